"""Which revisions run, and with how many replicas each."""

from dataclasses import dataclass, replace

from modelfleet.api.spec import Spec
from modelfleet.controller.seen import Seen
from modelfleet.controller.target import sizing_for_traffic
from modelfleet.controller.trouble import Trouble, revision_trouble
from modelfleet.manifests.children import IN_PLACE_ANNOTATION
from modelfleet.rollout.revision import StoredRevision
from modelfleet.rollout.step import Fleet, Step, next_step
from modelfleet.scaling.demand import ScaleDecision, ScaleReason
from modelfleet.scaling.replicas import choose_replicas
from modelfleet.settings import Settings
from modelfleet.sizing.shape import Sizing


@dataclass(frozen=True)
class Serving:
    revisions: list[StoredRevision]
    """All of them, newest first, as they should now be stored."""
    active: StoredRevision
    """The one that should end up with every replica: the newest, unless that was undone."""
    sizing: Sizing
    scale: ScaleDecision
    step: Step
    trouble: Trouble | None
    """Of the active revision's pods."""


def plan_serving(seen: Seen, spec: Spec, target: StoredRevision | None, settings: Settings) -> Serving | None:
    """With no target, as for a spec that cannot be planned, what was running carries on."""
    revisions = [target, *(r for r in seen.revisions if r.name != target.name)] if target else seen.revisions
    if not revisions:
        return None
    newest, *rest = (replace(r, was_ready=r.was_ready or seen.ready_replicas(r.name) > 0) for r in revisions)
    proven = [revision for revision in rest if revision.was_ready and revision.name in seen.deployments]
    if proven and not newest.was_ready and not newest.undone:
        newest = replace(newest, undone=_reason_to_undo(revision_trouble(seen, newest.name), spec))

    active, older = newest, proven
    if newest.undone and (fallbacks := proven or [revision for revision in rest if revision.was_ready]):
        active, older = fallbacks[0], proven[1:]

    sizing = sizing_for_traffic(active.data, spec, settings) or _sizing_as_it_stands(seen, active)
    scale = choose_replicas(spec, sizing, _last_decision(seen), seen.history)
    trouble = revision_trouble(seen, active.name)
    # A stopping pod is about to give its room back.
    is_making_room = any("deletionTimestamp" in pod["metadata"] for pod in seen.pods)
    wanted = replace(
        _fleet(seen, active), lacks_room=bool(trouble and trouble.lacks_room) and not is_making_room
    )
    fleets = [_fleet(seen, revision) for revision in older]
    step = next_step(scale.replicas, wanted, fleets, may_stop_first=spec.rollout.strategy == "Auto")
    return Serving([newest, *rest], active, sizing, scale, step, trouble)


def _reason_to_undo(trouble: Trouble | None, spec: Spec) -> str | None:
    if not trouble or not trouble.is_fatal or (trouble.lacks_room and spec.rollout.strategy == "SurgeOnly"):
        return None
    return trouble.message


def _sizing_as_it_stands(seen: Seen, active: StoredRevision) -> Sizing:
    """Traffic that the pods cannot serve must not pull the default maximum back to an older plan's."""
    sizing, shown = active.data.sizing, seen.status.plan
    if shown is None or shown.replicas <= sizing.plan.replicas:
        return sizing
    return replace(sizing, plan=sizing.plan.model_copy(update={"replicas": shown.replicas}))


def _last_decision(seen: Seen) -> ScaleDecision | None:
    if last := seen.status.scaling:
        reason = next((known for known in ScaleReason if known == last.reason), ScaleReason.PLANNED)
        return ScaleDecision(last.desired_replicas, reason, last.message)
    return None


def _fleet(seen: Seen, revision: StoredRevision) -> Fleet:
    fleet = Fleet(revision.name, revision.data.shape, revision.data.plan.concurrency_per_replica)
    if not (deployment := seen.deployments.get(revision.name)):
        return fleet
    in_place_of = deployment["metadata"].get("annotations", {}).get(IN_PLACE_ANNOTATION, "")
    return replace(
        fleet,
        replicas=deployment["spec"]["replicas"],
        ready=seen.ready_replicas(revision.name),
        scheduled=sum("nodeName" in pod["spec"] for pod in seen.pods_of(revision.name)),
        in_place_of=int(in_place_of) if in_place_of.isdecimal() else None,
    )
