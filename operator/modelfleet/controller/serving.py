"""Which revisions run, and with how many replicas each."""

from dataclasses import dataclass, replace

from modelfleet.api.spec import Spec
from modelfleet.controller.seen import Seen
from modelfleet.controller.target import sizing_for_traffic, waits_for_room
from modelfleet.controller.trial import Trial, follow_trial
from modelfleet.controller.trouble import Trouble, revision_trouble
from modelfleet.manifests.children import IN_PLACE_ANNOTATION
from modelfleet.rollout.gate import Verdict
from modelfleet.rollout.revision import StoredRevision
from modelfleet.rollout.step import Fleet, Step, next_step, trial_step
from modelfleet.scaling.demand import ScaleDecision, ScaleReason
from modelfleet.scaling.replicas import choose_replicas
from modelfleet.settings import Settings
from modelfleet.sizing.shape import Sizing


@dataclass(frozen=True)
class Serving:
    revisions: list[StoredRevision]
    """All of them, newest first, as they should now be stored."""
    active: StoredRevision
    """The one that should end up with every replica: the newest, unless that is on trial or undone."""
    sizing: Sizing
    scale: ScaleDecision
    step: Step
    trouble: Trouble | None
    """Of the active revision's pods."""
    trial: Trial | None
    verdict: Verdict | None
    """Only at the moment that the quality gate gives one."""


def plan_serving(seen: Seen, spec: Spec, target: StoredRevision | None, settings: Settings) -> Serving | None:
    """With no target, as for a spec that cannot be planned, what was running carries on."""
    revisions = [target, *(r for r in seen.revisions if r.name != target.name)] if target else seen.revisions
    if not revisions:
        return None
    newest, *rest = (
        replace(r, was_ready=r.was_ready or (not r.on_trial and seen.ready_replicas(r.name) > 0))
        for r in revisions
    )
    good = [revision for revision in rest if revision.was_ready]
    running = [revision for revision in good if revision.name in seen.deployments]
    fallback = next(iter(running or good), None)
    newest, standing = _judged(seen, spec, newest, fallback, settings)
    active, older = newest, running
    if fallback and (newest.undone or newest.on_trial):
        active, older = fallback, running[1:]

    sizing = sizing_for_traffic(active.data, spec, settings) or _sizing_as_it_stands(seen, active)
    scale = choose_replicas(spec, sizing, _last_decision(seen), seen.history)
    wanted = _fleet(seen, active)
    may_stop_first = spec.rollout.strategy == "Auto" and (not spec.quality_gate or wanted.ready > 0)
    step = next_step(scale.replicas, wanted, [_fleet(seen, revision) for revision in older], may_stop_first)
    trial = standing if isinstance(standing, Trial) else None
    # A trial waits for an earlier rollout to end, since the Service can be held to only one revision.
    if trial and not step.is_rolling and spec.replicas != 0:
        step = trial_step(scale.replicas, _fleet(seen, newest), wanted, may_stop_first)
    return Serving(
        revisions=[newest, *rest],
        active=active,
        sizing=sizing,
        scale=scale,
        step=step,
        trouble=revision_trouble(seen, active.name),
        trial=trial,
        verdict=standing if isinstance(standing, Verdict) else None,
    )


def _judged(
    seen: Seen, spec: Spec, newest: StoredRevision, fallback: StoredRevision | None, settings: Settings
) -> tuple[StoredRevision, Trial | Verdict | None]:
    """The newest revision, marked as on trial, passed or undone, if there is a good one to return to."""
    if newest.was_ready or newest.undone:
        return newest, None
    gate = spec.quality_gate if fallback else None
    newest = replace(newest, on_trial=gate is not None)
    trouble = revision_trouble(seen, newest.name)
    if fallback and trouble and trouble.is_fatal and not (trouble.lacks_room and waits_for_room(spec)):
        return replace(newest, undone=f"It never became ready. {trouble.message}"), None
    if not gate or not fallback:
        return newest, None
    standing = follow_trial(seen, spec, gate, newest.name, fallback.name, settings)
    if isinstance(standing, Trial):
        return newest, standing
    if standing.passed:
        return replace(newest, on_trial=False, was_ready=True), standing
    return replace(newest, undone=f"It failed the quality gate. {standing.message}"), standing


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
    trouble = revision_trouble(seen, revision.name)
    return replace(
        fleet,
        lacks_room=bool(trouble and trouble.lacks_room) and not seen.is_making_room,
        is_overdue=bool(trouble and trouble.is_overdue),
        replicas=deployment["spec"]["replicas"],
        ready=seen.ready_replicas(revision.name),
        scheduled=sum("nodeName" in pod["spec"] for pod in seen.pods_of(revision.name)),
        in_place_of=int(in_place_of) if in_place_of.isdecimal() else None,
    )
