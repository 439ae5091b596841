"""A service's status, and the Events for what has changed in it."""

from dataclasses import dataclass

from modelfleet.api import names
from modelfleet.api.identity import REFRESH_ANNOTATION
from modelfleet.api.settings import Settings
from modelfleet.api.status import Condition, Measured, Scaling, Status
from modelfleet.decide.problems import Problem
from modelfleet.decide.serving import Serving
from modelfleet.decide.snapshot import Snapshot
from modelfleet.manifests.children import chart_image, service_url
from modelfleet.scaling.demand import ScaleReason
from modelfleet.sizing.planner import capacity_warning

_MESSAGE_CHARACTERS = 4000


@dataclass(frozen=True)
class Event:
    type: str
    reason: str
    message: str


def build_status(
    snapshot: Snapshot, serving: Serving | None, problem: Problem | None, settings: Settings
) -> Status:
    """`problem` is what keeps the spec from becoming a revision that runs."""
    on_trial = {revision.name for revision in (serving.revisions if serving else ()) if revision.on_trial}
    ready = sum(map(snapshot.ready_replicas, snapshot.deployments.keys() - on_trial))
    selector = ",".join(f"{key}={value}" for key, value in names.labels(snapshot.owner, "engine").items())
    counts = Status(
        replicas=sum(live.get("status", {}).get("replicas", 0) for live in snapshot.deployments.values()),
        ready_replicas=ready,
        selector=selector,
        scaling=snapshot.status.scaling,
    )
    if serving is None:
        return _with_conditions(snapshot, counts, _readiness(ready, None, problem), problem, [])

    data = serving.active.data
    status = counts.model_copy(
        update={
            "url": service_url(snapshot.owner, settings),
            "image": data.image,
            "model_revision": data.facts.commit or data.planned_for.revision,
            "plan": serving.sizing.plan,
            "measured": _measured(snapshot, serving),
            "scaling": _scaling(snapshot, serving),
        }
    )
    problem = problem or _progress(snapshot, serving)
    up_to_date = _up_to_date(snapshot, serving, settings)
    return _with_conditions(snapshot, status, _readiness(ready, serving, problem), problem, [up_to_date])


def with_problem(snapshot: Snapshot, status: Status, problem: Problem) -> Status:
    """`status` with another cause, for when nothing can be decided or the API server says no."""
    ready = status.holding("Ready")
    readiness = (True, ready.reason, ready.message) if ready else (False, problem.reason, problem.message)
    others = [condition for condition in status.conditions if condition.type == "UpToDate"]
    return _with_conditions(snapshot, status, readiness, problem, others)


def events_between(before: Status, after: Status) -> list[Event]:
    events = []
    if (was := before.scaling) and (now := after.scaling) and was.desired_replicas != now.desired_replicas:
        message = f"Scaled from {was.desired_replicas} to {now.desired_replicas} replicas: {now.message}."
        events.append(Event("Normal", now.reason, message))
    if (now := after.scaling) and now.blocked and not (was and was.blocked):
        message = f"{after.ready_replicas} of {now.desired_replicas} replicas are ready. {now.blocked}"
        events.append(Event("Warning", "ScaleUpBlocked", message))
    if after.state != before.state:
        stalled = after.holding("Stalled")
        if shown := stalled or after.holding("Reconciling") or after.holding("Ready"):
            events.append(Event("Warning" if stalled else "Normal", shown.reason, shown.message))
    if after.measured and after.measured.warning and after.measured != before.measured:
        events.append(Event("Warning", "KVCacheShort", after.measured.warning))
    return events


def _progress(snapshot: Snapshot, serving: Serving) -> Problem | None:
    if undone := serving.revisions[0].undone:
        retry = f"Change the spec, or set the annotation {REFRESH_ANNOTATION} to a new value to try again."
        return Problem("RolledBack", f"The new revision was undone. {undone}\n{retry}")
    if serving.trial:
        return serving.trial.problem
    ready, desired = snapshot.ready_replicas(serving.active.name), serving.scale.replicas
    if serving.problem and serving.problem.is_stalled and (not ready or serving.step.is_rolling):
        return serving.problem
    cause = f" {serving.problem.message}" if serving.problem else ""
    if serving.step.is_rolling:
        how = (
            "" if serving.step.in_place_of is None else " There is no spare room, so old replicas stop first."
        )
        return Problem(
            "RollingOut", f"{ready} of {desired} new replicas are ready.{how}{cause}", is_stalled=False
        )
    if desired and not ready:
        return serving.problem or Problem("Starting", "The engine is starting.", is_stalled=False)
    return None


def _readiness(ready: int, serving: Serving | None, problem: Problem | None) -> tuple[bool, str, str]:
    if serving and serving.scale.replicas == 0:
        is_fixed = serving.scale.reason == ScaleReason.FIXED
        cause = "as asked" if is_fixed else "as it is idle; a request to the gateway wakes it"
        return True, "ScaledToZero", f"The service has no replicas, {cause}."
    if problem and not ready:
        return False, problem.reason, problem.message
    desired = f" of {serving.scale.replicas}" if serving else ""
    cause = f" {serving.problem.message}" if serving and serving.problem else ""
    return True, "Ready", f"{ready}{desired} replicas are ready.{cause}"


def _up_to_date(snapshot: Snapshot, serving: Serving, settings: Settings) -> Condition:
    data = serving.active.data
    image = chart_image(data, settings)
    if image == data.image:
        return _condition(snapshot, "UpToDate", True, "CurrentImage", "")
    message = f"The chart names {image}. "
    if settings.engine_updates == "rolling":
        message += "Services take it one at a time, and wait while one fails to."
    else:
        message += f"Set the annotation {REFRESH_ANNOTATION} to a new value to roll it out."
    return _condition(snapshot, "UpToDate", False, "NewImage", message)


def _measured(snapshot: Snapshot, serving: Serving) -> Measured | None:
    plan, before = serving.sizing.plan, snapshot.status
    if tokens := snapshot.kv_cache_tokens.get(serving.active.name):
        return Measured(kv_cache_tokens=tokens, warning=capacity_warning(plan, tokens))
    return before.measured if before.plan and before.plan.kv_cache_tokens == plan.kv_cache_tokens else None


def _scaling(snapshot: Snapshot, serving: Serving) -> Scaling:
    before, scale = snapshot.status.scaling, serving.scale
    changed_at = before and before.last_scale_time
    if before and before.desired_replicas != scale.replicas:
        changed_at = snapshot.timestamp
    return Scaling(
        desired_replicas=scale.replicas,
        reason=scale.reason,
        message=scale.message,
        last_scale_time=changed_at,
        signals=before and before.signals
        if snapshot.history.signals is None
        else list(snapshot.history.signals),
        blocked=_blocked(serving),
    )


def _blocked(serving: Serving) -> str | None:
    # A rollout that waits for room says so itself, and ends by making some.
    is_blocked = serving.problem and serving.problem.lacks_room and not serving.step.is_rolling
    return serving.problem.message[:_MESSAGE_CHARACTERS] if is_blocked and serving.problem else None


def _with_conditions(
    snapshot: Snapshot,
    status: Status,
    readiness: tuple[bool, str, str],
    problem: Problem | None,
    others: list[Condition],
) -> Status:
    state = problem.reason if problem else readiness[1]
    conditions = [_condition(snapshot, "Ready", *readiness)]
    for kind, is_stalled in (("Reconciling", False), ("Stalled", True)):
        holds = problem is not None and problem.is_stalled == is_stalled
        conditions.append(
            _condition(snapshot, kind, holds, state, problem.message if problem and holds else "")
        )
    generation = snapshot.resource["metadata"]["generation"]
    return status.model_copy(
        update={"observed_generation": generation, "state": state, "conditions": conditions + others}
    )


def _condition(snapshot: Snapshot, kind: str, holds: bool, reason: str, message: str) -> Condition:
    since = (
        c.last_transition_time for c in snapshot.status.conditions if (c.type, c.status) == (kind, str(holds))
    )
    return Condition(
        type=kind,
        status="True" if holds else "False",
        reason=reason,
        message=message[:_MESSAGE_CHARACTERS],
        observed_generation=snapshot.resource["metadata"]["generation"],
        last_transition_time=next(since, snapshot.timestamp),
    )
