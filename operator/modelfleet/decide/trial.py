"""Where a new revision stands with the quality gate."""

from dataclasses import dataclass

from modelfleet.api.base import Json
from modelfleet.api.settings import Settings
from modelfleet.api.spec import QualityGate, Spec
from modelfleet.decide.jobs import Unread, read_job
from modelfleet.decide.problems import Problem, revision_problem
from modelfleet.decide.snapshot import Snapshot, pod_address
from modelfleet.manifests.gate_job import gate_job
from modelfleet.rollout.gate import GateReport, Scores, Verdict, judge
from modelfleet.runtimes.base import PORT

_EVALUATING = "Evaluating"
_OR_UNGATED = "or remove qualityGate to roll out with no comparison."


@dataclass(frozen=True)
class GateTrial:
    """A trial with no verdict yet."""

    problem: Problem
    job: Json | None = None
    recheck_seconds: float | None = None


def follow_trial(
    snapshot: Snapshot, spec: Spec, gate: QualityGate, candidate: str, baseline: str, settings: Settings
) -> Verdict | GateTrial:
    pod = next(iter(snapshot.ready_pods_of(candidate)), None)
    if pod is None or not snapshot.ready_replicas(baseline):
        return GateTrial(_waiting(snapshot, spec, candidate, baseline))
    # The pod's uid, so that a later pod at the same address is never judged by this one's scores.
    url = f"http://{pod_address(pod, 'http', PORT)}/v1"
    job = gate_job(snapshot.owner, spec, gate, pod["metadata"]["uid"], url, settings)
    message = f"Job {job['metadata']['name']} is scoring the old revision and the new."
    found = read_job(
        snapshot, job, _read_report, Problem(_EVALUATING, message, is_stalled=False), "GateFailed"
    )
    if isinstance(found, Unread):
        return GateTrial(found.problem, None if found.is_due else job, found.retry_in_seconds)
    return judge(found, gate.max_score_drop)


def _read_report(text: str) -> Scores | Problem:
    report = GateReport.model_validate_json(text)
    return report.scores or Problem("GateFailed", f"The quality gate could not score: {report.failure}")


def _waiting(snapshot: Snapshot, spec: Spec, candidate: str, baseline: str) -> Problem:
    if spec.replicas == 0:
        return Problem("GateNeedsReplica", f"The quality gate needs a replica. Raise replicas, {_OR_UNGATED}")
    if not snapshot.ready_replicas(baseline):
        problem = revision_problem(snapshot, baseline)
        if problem and problem.is_stalled:
            message = f"The old revision has no replica to score. {problem.message} Mend that, {_OR_UNGATED}"
            return Problem("GateNeedsReplica", message)
        return Problem(_EVALUATING, "The old revision is starting, to be scored.", is_stalled=False)
    problem = revision_problem(snapshot, candidate)
    if problem and problem.lacks_room and not snapshot.is_making_room:
        message = (
            "The new revision has no room beside the old, and a gated rollout never stops the last ready "
            f"replica. {problem.message} Free a GPU, {_OR_UNGATED}"
        )
        return Problem("GateNeedsRoom", message)
    return problem or Problem(_EVALUATING, "The new revision is starting, to be scored.", is_stalled=False)
