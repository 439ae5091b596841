"""Finds the revision that a spec asks for: a stored one, a new one, or why there is none yet."""

from contextlib import suppress
from dataclasses import dataclass, replace

from modelfleet.api.base import Json
from modelfleet.api.plan import Unplannable
from modelfleet.api.settings import Settings
from modelfleet.api.spec import Spec
from modelfleet.decide.jobs import Unread, read_job
from modelfleet.decide.problems import Problem, revision_problem
from modelfleet.decide.snapshot import ClusterCapacity, Snapshot
from modelfleet.hardware.supply import read_supply
from modelfleet.manifests.children import chart_image, new_revision
from modelfleet.manifests.inspection_job import inspection_job
from modelfleet.model.facts import ModelFacts
from modelfleet.model.report import Report
from modelfleet.rollout.revision import Revision, StoredRevision
from modelfleet.runtimes.registry import RUNTIMES, plan_service, runtime_for
from modelfleet.sizing.planner import size_on_shape
from modelfleet.sizing.shape import Sizing

_REPLAN_SECONDS = 60


class CapacityNeeded(Exception):
    """Asks the caller to read the cluster's capacity and decide again."""


@dataclass(frozen=True)
class Target:
    revision: StoredRevision | None = None
    problem: Problem | None = None
    job: Json | None = None
    """The inspection Job that should exist: it holds the facts until a revision does."""
    recheck_seconds: float | None = None
    waits_for_nodes: bool = False


def find_target(snapshot: Snapshot, spec: Spec, settings: Settings) -> Target:
    if candidates := _stored_revisions_for(snapshot, spec, settings):
        stored = candidates[0]
        if snapshot.may_update and stored.data.image != chart_image(stored.data, settings):
            return Target(_on_chart_image(snapshot, candidates, settings))
        return Target(_on_next_card(snapshot, spec, stored, settings) or _as_newest(snapshot, stored))

    try:
        runtime_for(spec, settings).check(spec, snapshot.owner.name)
    except Unplannable as refusal:
        return Target(problem=Problem(refusal.reason, refusal.message))

    facts, job = _facts(snapshot, spec, settings)
    if isinstance(facts, Unread):
        job = None if facts.is_due else job
        return Target(problem=facts.problem, job=job, recheck_seconds=facts.retry_in_seconds)
    try:
        return Target(_planned(snapshot, spec, facts, settings), job=job)
    except Unplannable as refusal:
        problem = Problem(refusal.reason, refusal.message)
        if spec.hardware.cpu:
            return Target(problem=problem, job=job)
        return Target(problem=problem, job=job, recheck_seconds=_REPLAN_SECONDS, waits_for_nodes=True)


def sizing_for_traffic(revision: Revision, spec: Spec, settings: Settings) -> Sizing | None:
    """The revision's own pods under the spec's traffic, or None if they cannot serve it."""
    if revision.has_traffic_of(spec):
        return revision.sizing
    asked = revision.planned_for.model_copy(update={"traffic": spec.traffic, "slo": spec.slo})
    profile = RUNTIMES[revision.plan.runtime].profile
    return size_on_shape(asked, revision.facts, profile, revision.shape, settings)


def waits_for_room(spec: Spec) -> bool:
    """Whether a rollout that finds none waits, where another would be undone."""
    return spec.quality_gate is not None or spec.rollout.strategy == "SurgeOnly"


def _stored_revisions_for(snapshot: Snapshot, spec: Spec, settings: Settings) -> list[StoredRevision]:
    """Best first: planned for this very traffic, then the newest."""
    candidates = [r for r in snapshot.revisions_in_use if r.data.has_pod_settings_of(spec, snapshot.refresh)]
    candidates.sort(key=lambda revision: not revision.data.has_traffic_of(spec))
    return [r for r in candidates if sizing_for_traffic(r.data, spec, settings)]


def _next_number(snapshot: Snapshot) -> int:
    return max((revision.number for revision in snapshot.revisions), default=0) + 1


def _as_newest(snapshot: Snapshot, stored: StoredRevision) -> StoredRevision:
    return stored if stored is snapshot.revisions[0] else replace(stored, number=_next_number(snapshot))


def _planned(
    snapshot: Snapshot, spec: Spec, facts: ModelFacts, settings: Settings, cards_tried: tuple[str, ...] = ()
) -> StoredRevision:
    capacity = ClusterCapacity([], [], []) if spec.hardware.cpu else snapshot.capacity
    if capacity is None:
        raise CapacityNeeded
    supply = read_supply(
        spec, settings, capacity.nodes, capacity.pods, capacity.quotas, own_pods=snapshot.pods
    )
    supply = replace(supply, offers=tuple(o for o in supply.offers if o.card.name not in cards_tried))
    sizing = plan_service(spec, facts, settings, supply)
    revision = new_revision(
        snapshot.owner, spec, snapshot.refresh, facts, sizing, settings, _next_number(snapshot)
    )
    return replace(revision, data=revision.data.model_copy(update={"cards_tried": list(cards_tried)}))


def _on_next_card(
    snapshot: Snapshot, spec: Spec, stored: StoredRevision, settings: Settings
) -> StoredRevision | None:
    """For a revision that has never found a node. A scale-up that waits is no reason to move."""
    gpu = stored.data.shape.gpu
    if not gpu or stored.was_ready or stored.undone:
        return None
    problem = revision_problem(snapshot, stored.name)
    if not problem or problem.reason != "Unschedulable" or not problem.is_fatal:
        return None
    rounds = [(*stored.data.cards_tried, gpu.name)]
    if problem.lacks_room and waits_for_room(spec) and any(r.was_ready for r in snapshot.revisions):
        rounds.append(())  # Room may come on any card, so it goes round them again.
    for cards_tried in rounds:
        with suppress(Unplannable):
            planned = _planned(snapshot, spec, stored.data.facts, settings, cards_tried)
            if planned.data.plan.gpu != gpu.name:
                return planned
    return None


def _on_chart_image(
    snapshot: Snapshot, candidates: list[StoredRevision], settings: Settings
) -> StoredRevision:
    """The same commit and plan on the chart's image: pods that already run it, or else new ones."""
    data = candidates[0].data
    image = chart_image(data, settings)
    if running := next((revision for revision in candidates if revision.data.image == image), None):
        return _as_newest(snapshot, running)
    revision = new_revision(
        snapshot.owner,
        data.planned_for,
        data.refresh,
        data.facts,
        data.sizing,
        settings,
        _next_number(snapshot),
    )
    return replace(revision, data=revision.data.model_copy(update={"is_engine_update": True}))


def _facts(snapshot: Snapshot, spec: Spec, settings: Settings) -> tuple[ModelFacts | Unread, Json | None]:
    known = next(
        (r.data for r in snapshot.revisions_in_use if r.data.has_model_of(spec, snapshot.refresh)), None
    )
    if known and known.planned_for.draft_source == spec.draft_source:
        return known.facts, None
    job = inspection_job(
        snapshot.owner, spec, snapshot.refresh, known.facts.commit if known else None, settings
    )
    reading = Problem("Inspecting", f"Job {job['metadata']['name']} is reading the model.", is_stalled=False)
    return read_job(snapshot, job, _read_report, reading, "InspectionFailed"), job


def _read_report(text: str) -> ModelFacts | Problem:
    report = Report.model_validate_json(text)
    if report.failure:
        return Problem(report.failure.reason, report.failure.message)
    assert report.facts
    return report.facts
