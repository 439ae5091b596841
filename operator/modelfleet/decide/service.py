"""The middle of a reconcile: what was seen in, what to do out. No I/O and no clock."""

from dataclasses import dataclass, field

from pydantic import ValidationError

from modelfleet.api.base import describe_errors
from modelfleet.api.names import service_name
from modelfleet.api.settings import Settings
from modelfleet.api.spec import Spec
from modelfleet.api.status import Status
from modelfleet.decide.load_watch import LoadWatch, load_watch
from modelfleet.decide.problems import Problem
from modelfleet.decide.serving import Serving, plan_serving
from modelfleet.decide.shrinking import deletion_cost_writes
from modelfleet.decide.snapshot import Snapshot
from modelfleet.decide.status import Event, build_status, with_problem
from modelfleet.decide.target import Target, find_target
from modelfleet.decide.writes import Write, is_service_name_taken, job_writes, policy_writes, serving_writes
from modelfleet.manifests.children import chart_image
from modelfleet.rollout.turns import Update

RECHECK_SECONDS = 30
"""For problem whose end, or whose deadline, sends us no event."""


@dataclass(frozen=True)
class Decision:
    status: Status
    writes: list[Write] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    """Beside those that the change of status gives."""
    watch: LoadWatch | None = None
    recheck_seconds: float | None = None
    waits_for_nodes: bool = False
    update: Update | None = None


def decide(snapshot: Snapshot, settings: Settings) -> Decision:
    """Raises CapacityNeeded if it has to plan on GPUs and `seen` has no capacity."""
    try:
        spec = Spec.model_validate(snapshot.resource["spec"])
    except ValidationError as error:
        return Decision(
            with_problem(snapshot, snapshot.status, Problem("InvalidSpec", describe_errors(error, "spec")))
        )

    target = (
        _name_conflict(snapshot) if is_service_name_taken(snapshot) else find_target(snapshot, spec, settings)
    )
    serving = plan_serving(snapshot, spec, target.revision, settings)
    trial, verdict = (serving.trial, serving.verdict) if serving else (None, None)
    is_waiting = serving and any(
        snapshot.ready_replicas(n) < count for n, count in serving.step.replicas.items()
    )
    rechecks = (
        target.recheck_seconds,
        trial.recheck_seconds if trial else None,
        RECHECK_SECONDS if is_waiting else None,
    )
    jobs = [job for job in (target.job, trial.job if trial else None) if job]
    writes = policy_writes(snapshot, settings)
    if serving:
        writes += deletion_cost_writes(snapshot, serving) + serving_writes(snapshot, serving)
    return Decision(
        status=build_status(snapshot, serving, target.problem, settings),
        writes=writes + job_writes(snapshot, jobs),
        events=[Event("Normal", "GatePassed", verdict.message)] if verdict and verdict.passed else [],
        watch=load_watch(snapshot, spec, serving) if serving else None,
        recheck_seconds=min((seconds for seconds in rechecks if seconds is not None), default=None),
        waits_for_nodes=target.waits_for_nodes,
        update=_engine_update(serving, settings) if serving and not target.problem else None,
    )


def _engine_update(serving: Serving, settings: Settings) -> Update | None:
    if settings.engine_updates != "rolling":
        return None
    newest = serving.revisions[0]
    has_run = newest.was_ready or not serving.scale.replicas
    is_settled = newest is serving.active and has_run and not serving.step.is_rolling
    if newest.data.image != chart_image(newest.data, settings):
        return Update.DUE if is_settled or newest.data.is_engine_update else None
    is_under_way = newest.data.is_engine_update and not is_settled
    return Update.UNDER_WAY if is_under_way and (newest.undone or not _is_parked(serving)) else None


def _is_parked(serving: Serving) -> bool:
    """Whether the new revision waits for a chance to start, which says nothing of its image."""
    if serving.trial:
        return serving.trial.problem.reason in ("GateNeedsRoom", "GateNeedsReplica")
    return bool(serving.problem and serving.problem.lacks_room and serving.problem.is_fatal)


def _name_conflict(snapshot: Snapshot) -> Target:
    message = (
        f"Service {service_name(snapshot.owner.name)} exists and is not this InferenceService's. "
        "Delete it, or give the InferenceService another name."
    )
    return Target(problem=Problem("NameConflict", message), recheck_seconds=RECHECK_SECONDS)
