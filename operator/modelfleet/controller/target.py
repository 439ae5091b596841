"""Finds the revision that a spec asks for: a stored one, a new one, or why there is none yet."""

from dataclasses import dataclass, replace

from modelfleet.api.base import Json
from modelfleet.api.spec import Spec
from modelfleet.controller.inspection import Unread, read_inspection
from modelfleet.controller.seen import Capacity, Seen
from modelfleet.controller.trouble import Trouble
from modelfleet.manifests.children import new_revision
from modelfleet.manifests.inspection_job import inspection_job
from modelfleet.rollout.revision import Revision, StoredRevision
from modelfleet.runtimes.registry import RUNTIMES, runtime_for
from modelfleet.settings import Settings
from modelfleet.sizing.facts import ModelFacts
from modelfleet.sizing.planner import size_on_shape, size_service
from modelfleet.sizing.shape import Sizing, Unplannable
from modelfleet.sizing.supply import read_supply

_REPLAN_SECONDS = 60


class CapacityNeeded(Exception):
    """Asks the caller to read the cluster's capacity and decide again."""


@dataclass(frozen=True)
class Target:
    revision: StoredRevision | None = None
    trouble: Trouble | None = None
    job: Json | None = None
    """The inspection Job that should exist: it holds the facts until a revision does."""
    recheck_seconds: float | None = None
    waits_for_nodes: bool = False


def find_target(seen: Seen, spec: Spec, settings: Settings) -> Target:
    next_number = max((revision.number for revision in seen.revisions), default=0) + 1
    if stored := _stored_revision_for(seen, spec, settings):
        is_newest = stored.number == next_number - 1
        return Target(stored if is_newest else replace(stored, number=next_number))

    runtime = runtime_for(spec, settings)
    try:
        runtime.check(spec)
    except Unplannable as refusal:
        return Target(trouble=Trouble(refusal.reason, refusal.message))

    facts, job = _facts(seen, spec, settings)
    if isinstance(facts, Unread):
        retry = facts.retry_in_seconds
        is_due = retry is not None and retry <= 0
        return Target(trouble=facts.trouble, job=None if is_due else job, recheck_seconds=retry)

    capacity = Capacity([], [], []) if spec.hardware.cpu else seen.capacity
    if capacity is None:
        raise CapacityNeeded
    try:
        supply = read_supply(
            spec, settings, capacity.nodes, capacity.pods, capacity.quotas, own_pods=seen.pods
        )
        sizing = size_service(spec, facts, runtime.profile, supply)
    except Unplannable as refusal:
        trouble = Trouble(refusal.reason, refusal.message)
        if spec.hardware.cpu:
            return Target(trouble=trouble, job=job)
        return Target(trouble=trouble, job=job, recheck_seconds=_REPLAN_SECONDS, waits_for_nodes=True)
    return Target(new_revision(seen.owner, spec, seen.refresh, facts, sizing, settings, next_number), job=job)


def sizing_for_traffic(revision: Revision, spec: Spec, settings: Settings) -> Sizing | None:
    """The revision's own pods under the spec's traffic, or None if they cannot serve it."""
    if revision.has_traffic_of(spec):
        return revision.sizing
    asked = revision.planned_for.model_copy(update={"traffic": spec.traffic, "slo": spec.slo})
    profile = RUNTIMES[revision.plan.runtime].profile
    return size_on_shape(asked, revision.facts, profile, revision.shape, settings)


def _stored_revision_for(seen: Seen, spec: Spec, settings: Settings) -> StoredRevision | None:
    candidates = [r for r in seen.revisions_in_use if r.data.has_pod_settings_of(spec, seen.refresh)]
    candidates.sort(key=lambda revision: not revision.data.has_traffic_of(spec))
    return next((r for r in candidates if sizing_for_traffic(r.data, spec, settings)), None)


def _facts(seen: Seen, spec: Spec, settings: Settings) -> tuple[ModelFacts | Unread, Json | None]:
    known = next((r.data for r in seen.revisions_in_use if r.data.has_model_of(spec, seen.refresh)), None)
    if known and known.planned_for.draft_source == spec.draft_source:
        return known.facts, None
    job = inspection_job(seen.owner, spec, seen.refresh, known.facts.commit if known else None, settings)
    return read_inspection(seen, job["metadata"]["name"]), job
