"""Where a new revision stands with the quality gate."""

from dataclasses import dataclass

from modelfleet.api.base import Json
from modelfleet.api.spec import QualityGate, Spec
from modelfleet.controller.jobs import Unread, read_job
from modelfleet.controller.seen import Seen, pod_address
from modelfleet.controller.trouble import Trouble, revision_trouble
from modelfleet.manifests.gate_job import gate_job
from modelfleet.rollout.gate import GateReport, Scores, Verdict, judge
from modelfleet.runtimes.base import PORT
from modelfleet.settings import Settings

_EVALUATING = "Evaluating"
_OR_UNGATED = "or remove qualityGate to roll out with no comparison."


@dataclass(frozen=True)
class Trial:
    """A trial with no verdict yet."""

    trouble: Trouble
    job: Json | None = None
    recheck_seconds: float | None = None


def follow_trial(
    seen: Seen, spec: Spec, gate: QualityGate, candidate: str, baseline: str, settings: Settings
) -> Verdict | Trial:
    pod = next(iter(seen.ready_pods_of(candidate)), None)
    if pod is None or not seen.ready_replicas(baseline):
        return Trial(_waiting(seen, spec, candidate, baseline))
    # The pod's uid, so that a later pod at the same address is never judged by this one's scores.
    url = f"http://{pod_address(pod, 'http', PORT)}/v1"
    job = gate_job(seen.owner, spec, gate, pod["metadata"]["uid"], url, settings)
    message = f"Job {job['metadata']['name']} is scoring the old revision and the new."
    found = read_job(seen, job, _read_report, Trouble(_EVALUATING, message, is_stalled=False), "GateFailed")
    if isinstance(found, Unread):
        return Trial(found.trouble, None if found.is_due else job, found.retry_in_seconds)
    return judge(found, gate.max_score_drop)


def _read_report(text: str) -> Scores | Trouble:
    report = GateReport.model_validate_json(text)
    return report.scores or Trouble("GateFailed", f"The quality gate could not score: {report.failure}")


def _waiting(seen: Seen, spec: Spec, candidate: str, baseline: str) -> Trouble:
    if spec.replicas == 0:
        return Trouble("GateNeedsReplica", f"The quality gate needs a replica. Raise replicas, {_OR_UNGATED}")
    if not seen.ready_replicas(baseline):
        trouble = revision_trouble(seen, baseline)
        if trouble and trouble.is_stalled:
            message = f"The old revision has no replica to score. {trouble.message} Mend that, {_OR_UNGATED}"
            return Trouble("GateNeedsReplica", message)
        return Trouble(_EVALUATING, "The old revision is starting, to be scored.", is_stalled=False)
    trouble = revision_trouble(seen, candidate)
    if trouble and trouble.lacks_room and not seen.is_making_room:
        message = (
            "The new revision has no room beside the old, and a gated rollout never stops the last ready "
            f"replica. {trouble.message} Free a GPU, {_OR_UNGATED}"
        )
        return Trouble("GateNeedsRoom", message)
    return trouble or Trouble(_EVALUATING, "The new revision is starting, to be scored.", is_stalled=False)
