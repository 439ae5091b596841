"""A service's status, and the Events for what has changed in it."""

from dataclasses import dataclass

from modelfleet.api.identity import REFRESH_ANNOTATION
from modelfleet.api.status import Condition, Measured, Scaling, Status
from modelfleet.controller.seen import Seen
from modelfleet.controller.serving import Serving
from modelfleet.controller.trouble import Trouble
from modelfleet.manifests import names
from modelfleet.manifests.children import chart_image, service_url
from modelfleet.scaling.demand import ScaleReason
from modelfleet.settings import Settings
from modelfleet.sizing.planner import capacity_warning

_MESSAGE_CHARACTERS = 4000


@dataclass(frozen=True)
class Event:
    type: str
    reason: str
    message: str


def build_status(seen: Seen, serving: Serving | None, trouble: Trouble | None, settings: Settings) -> Status:
    """`trouble` is what keeps the spec from becoming a revision that runs."""
    on_trial = {revision.name for revision in (serving.revisions if serving else ()) if revision.on_trial}
    ready = sum(map(seen.ready_replicas, seen.deployments.keys() - on_trial))
    selector = ",".join(f"{key}={value}" for key, value in names.labels(seen.owner, "engine").items())
    counts = Status(
        replicas=sum(live.get("status", {}).get("replicas", 0) for live in seen.deployments.values()),
        ready_replicas=ready,
        selector=selector,
        scaling=seen.status.scaling,
    )
    if serving is None:
        return _with_conditions(seen, counts, _readiness(ready, None, trouble), trouble, [])

    data = serving.active.data
    status = counts.model_copy(
        update={
            "url": service_url(seen.owner, settings),
            "image": data.image,
            "model_revision": data.facts.commit or data.planned_for.revision,
            "plan": serving.sizing.plan,
            "measured": _measured(seen, serving),
            "scaling": _scaling(seen, serving),
        }
    )
    trouble = trouble or _progress(seen, serving)
    up_to_date = _up_to_date(seen, serving, settings)
    return _with_conditions(seen, status, _readiness(ready, serving, trouble), trouble, [up_to_date])


def with_trouble(seen: Seen, status: Status, trouble: Trouble) -> Status:
    """`status` with another cause, for when nothing can be decided or the API server says no."""
    ready = status.holding("Ready")
    readiness = (True, ready.reason, ready.message) if ready else (False, trouble.reason, trouble.message)
    others = [condition for condition in status.conditions if condition.type == "UpToDate"]
    return _with_conditions(seen, status, readiness, trouble, others)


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


def _progress(seen: Seen, serving: Serving) -> Trouble | None:
    if undone := serving.revisions[0].undone:
        retry = f"Change the spec, or set the annotation {REFRESH_ANNOTATION} to a new value to try again."
        return Trouble("RolledBack", f"The new revision was undone. {undone}\n{retry}")
    if serving.trial:
        return serving.trial.trouble
    ready, desired = seen.ready_replicas(serving.active.name), serving.scale.replicas
    if serving.trouble and serving.trouble.is_stalled and (not ready or serving.step.is_rolling):
        return serving.trouble
    cause = f" {serving.trouble.message}" if serving.trouble else ""
    if serving.step.is_rolling:
        how = (
            "" if serving.step.in_place_of is None else " There is no spare room, so old replicas stop first."
        )
        return Trouble(
            "RollingOut", f"{ready} of {desired} new replicas are ready.{how}{cause}", is_stalled=False
        )
    if desired and not ready:
        return serving.trouble or Trouble("Starting", "The engine is starting.", is_stalled=False)
    return None


def _readiness(ready: int, serving: Serving | None, trouble: Trouble | None) -> tuple[bool, str, str]:
    if serving and serving.scale.replicas == 0:
        is_fixed = serving.scale.reason == ScaleReason.FIXED
        cause = "as asked" if is_fixed else "as it is idle; a request to the gateway wakes it"
        return True, "ScaledToZero", f"The service has no replicas, {cause}."
    if trouble and not ready:
        return False, trouble.reason, trouble.message
    desired = f" of {serving.scale.replicas}" if serving else ""
    cause = f" {serving.trouble.message}" if serving and serving.trouble else ""
    return True, "Ready", f"{ready}{desired} replicas are ready.{cause}"


def _up_to_date(seen: Seen, serving: Serving, settings: Settings) -> Condition:
    data = serving.active.data
    image = chart_image(data, settings)
    if image == data.image:
        return _condition(seen, "UpToDate", True, "CurrentImage", "")
    message = f"The chart names {image}. "
    if settings.engine_updates == "rolling":
        message += "Services take it one at a time, and wait while one fails to."
    else:
        message += f"Set the annotation {REFRESH_ANNOTATION} to a new value to roll it out."
    return _condition(seen, "UpToDate", False, "NewImage", message)


def _measured(seen: Seen, serving: Serving) -> Measured | None:
    plan, before = serving.sizing.plan, seen.status
    if tokens := seen.kv_cache_tokens.get(serving.active.name):
        return Measured(kv_cache_tokens=tokens, warning=capacity_warning(plan, tokens))
    return before.measured if before.plan and before.plan.kv_cache_tokens == plan.kv_cache_tokens else None


def _scaling(seen: Seen, serving: Serving) -> Scaling:
    before, scale = seen.status.scaling, serving.scale
    changed_at = before and before.last_scale_time
    if before and before.desired_replicas != scale.replicas:
        changed_at = seen.timestamp
    return Scaling(
        desired_replicas=scale.replicas,
        reason=scale.reason,
        message=scale.message,
        last_scale_time=changed_at,
        signals=before and before.signals if seen.history.signals is None else list(seen.history.signals),
        blocked=_blocked(serving),
    )


def _blocked(serving: Serving) -> str | None:
    # A rollout that waits for room says so itself, and ends by making some.
    is_blocked = serving.trouble and serving.trouble.lacks_room and not serving.step.is_rolling
    return serving.trouble.message[:_MESSAGE_CHARACTERS] if is_blocked and serving.trouble else None


def _with_conditions(
    seen: Seen,
    status: Status,
    readiness: tuple[bool, str, str],
    trouble: Trouble | None,
    others: list[Condition],
) -> Status:
    state = trouble.reason if trouble else readiness[1]
    conditions = [_condition(seen, "Ready", *readiness)]
    for kind, is_stalled in (("Reconciling", False), ("Stalled", True)):
        holds = trouble is not None and trouble.is_stalled == is_stalled
        conditions.append(_condition(seen, kind, holds, state, trouble.message if trouble and holds else ""))
    generation = seen.resource["metadata"]["generation"]
    return status.model_copy(
        update={"observed_generation": generation, "state": state, "conditions": conditions + others}
    )


def _condition(seen: Seen, kind: str, holds: bool, reason: str, message: str) -> Condition:
    since = (
        c.last_transition_time for c in seen.status.conditions if (c.type, c.status) == (kind, str(holds))
    )
    return Condition(
        type=kind,
        status="True" if holds else "False",
        reason=reason,
        message=message[:_MESSAGE_CHARACTERS],
        observed_generation=seen.resource["metadata"]["generation"],
        last_transition_time=next(since, seen.timestamp),
    )
