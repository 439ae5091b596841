"""Which revisions run, and with how many replicas each."""

from dataclasses import dataclass, replace

from modelfleet.api.settings import Settings
from modelfleet.api.spec import Spec
from modelfleet.decide.problems import Problem, revision_problem
from modelfleet.decide.snapshot import Snapshot
from modelfleet.decide.target import sizing_for_traffic, waits_for_room
from modelfleet.decide.trial import GateTrial, follow_trial
from modelfleet.manifests.children import IN_PLACE_ANNOTATION
from modelfleet.rollout.gate import Verdict
from modelfleet.rollout.revision import StoredRevision
from modelfleet.rollout.step import RevisionPods, Step, next_step, trial_step
from modelfleet.scaling.demand import ScaleDecision, ScaleReason
from modelfleet.scaling.replicas import choose_replicas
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
    problem: Problem | None
    """Of the active revision's pods."""
    trial: GateTrial | None
    verdict: Verdict | None
    """Only at the moment that the quality gate gives one."""


def plan_serving(
    snapshot: Snapshot, spec: Spec, target: StoredRevision | None, settings: Settings
) -> Serving | None:
    """With no target, as for a spec that cannot be planned, what was running carries on."""
    revisions = (
        [target, *(r for r in snapshot.revisions if r.name != target.name)] if target else snapshot.revisions
    )
    if not revisions:
        return None
    newest, *rest = (
        replace(r, was_ready=r.was_ready or (not r.on_trial and snapshot.ready_replicas(r.name) > 0))
        for r in revisions
    )
    good = [revision for revision in rest if revision.was_ready]
    running = [revision for revision in good if revision.name in snapshot.deployments]
    fallback = next(iter(running or good), None)
    newest, standing = _judged(snapshot, spec, newest, fallback, settings)
    active, older = newest, running
    if fallback and (newest.undone or newest.on_trial):
        active, older = fallback, running[1:]

    sizing = sizing_for_traffic(active.data, spec, settings) or _sizing_as_it_stands(snapshot, active)
    scale = choose_replicas(spec, sizing, _last_decision(snapshot), snapshot.history)
    wanted = _fleet(snapshot, active)
    may_stop_first = spec.rollout.strategy == "Auto" and (not spec.quality_gate or wanted.ready > 0)
    step = next_step(
        scale.replicas, wanted, [_fleet(snapshot, revision) for revision in older], may_stop_first
    )
    trial = standing if isinstance(standing, GateTrial) else None
    # A trial waits for an earlier rollout to end, since the Service can be held to only one revision.
    if trial and not step.is_rolling and spec.replicas != 0:
        step = trial_step(scale.replicas, _fleet(snapshot, newest), wanted, may_stop_first)
    return Serving(
        revisions=[newest, *rest],
        active=active,
        sizing=sizing,
        scale=scale,
        step=step,
        problem=revision_problem(snapshot, active.name),
        trial=trial,
        verdict=standing if isinstance(standing, Verdict) else None,
    )


def _judged(
    snapshot: Snapshot,
    spec: Spec,
    newest: StoredRevision,
    fallback: StoredRevision | None,
    settings: Settings,
) -> tuple[StoredRevision, GateTrial | Verdict | None]:
    """The newest revision, marked as on trial, passed or undone, if there is a good one to return to."""
    if newest.was_ready or newest.undone:
        return newest, None
    gate = spec.quality_gate if fallback else None
    newest = replace(newest, on_trial=gate is not None)
    problem = revision_problem(snapshot, newest.name)
    if fallback and problem and problem.is_fatal and not (problem.lacks_room and waits_for_room(spec)):
        return replace(newest, undone=f"It never became ready. {problem.message}"), None
    if not gate or not fallback:
        return newest, None
    standing = follow_trial(snapshot, spec, gate, newest.name, fallback.name, settings)
    if isinstance(standing, GateTrial):
        return newest, standing
    if standing.passed:
        return replace(newest, on_trial=False, was_ready=True), standing
    return replace(newest, undone=f"It failed the quality gate. {standing.message}"), standing


def _sizing_as_it_stands(snapshot: Snapshot, active: StoredRevision) -> Sizing:
    """Traffic that the pods cannot serve must not pull the default maximum back to an older plan's."""
    sizing, shown = active.data.sizing, snapshot.status.plan
    if shown is None or shown.replicas <= sizing.plan.replicas:
        return sizing
    return replace(sizing, plan=sizing.plan.model_copy(update={"replicas": shown.replicas}))


def _last_decision(snapshot: Snapshot) -> ScaleDecision | None:
    if last := snapshot.status.scaling:
        reason = next((known for known in ScaleReason if known == last.reason), ScaleReason.PLANNED)
        return ScaleDecision(last.desired_replicas, reason, last.message)
    return None


def _fleet(snapshot: Snapshot, revision: StoredRevision) -> RevisionPods:
    fleet = RevisionPods(revision.name, revision.data.shape, revision.data.plan.concurrency_per_replica)
    if not (deployment := snapshot.deployments.get(revision.name)):
        return fleet
    in_place_of = deployment["metadata"].get("annotations", {}).get(IN_PLACE_ANNOTATION, "")
    problem = revision_problem(snapshot, revision.name)
    return replace(
        fleet,
        lacks_room=bool(problem and problem.lacks_room) and not snapshot.is_making_room,
        is_overdue=bool(problem and problem.is_overdue),
        replicas=deployment["spec"]["replicas"],
        ready=snapshot.ready_replicas(revision.name),
        scheduled=sum("nodeName" in pod["spec"] for pod in snapshot.pods_of(revision.name)),
        in_place_of=int(in_place_of) if in_place_of.isdecimal() else None,
    )
