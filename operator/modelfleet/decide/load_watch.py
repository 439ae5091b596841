"""What a reconcile hands to the load monitor: whom to scrape, and what would be news."""

from dataclasses import dataclass

from modelfleet.api.base import Json
from modelfleet.api.spec import Spec
from modelfleet.decide.serving import Serving
from modelfleet.decide.snapshot import Snapshot, pod_address
from modelfleet.runtimes.base import PORT, MetricNames, Runtime
from modelfleet.runtimes.registry import RUNTIMES
from modelfleet.scaling.capacity import ReplicaCapacity, replica_capacity
from modelfleet.scaling.demand import ScaleDecision
from modelfleet.sizing.shape import Sizing


@dataclass(frozen=True)
class ScrapeTarget:
    revision: str
    pod: str
    address: str
    """Host and port."""
    metrics_path: str
    metrics: MetricNames


@dataclass(frozen=True)
class LoadWatch:
    uid: str | None
    spec: Spec
    sizing: Sizing
    capacity: ReplicaCapacity
    scale: ScaleDecision
    endpoints: list[ScrapeTarget]


def load_watch(snapshot: Snapshot, spec: Spec, serving: Serving) -> LoadWatch:
    endpoints = [
        _endpoint(revision.name, pod, RUNTIMES[revision.data.plan.runtime])
        for revision in serving.revisions
        if not revision.on_trial
        for pod in snapshot.ready_pods_of(revision.name)
    ]
    active = serving.active.data
    # The pods are the revision's, whatever the spec now says of the engine.
    asked = active.planned_for.model_copy(update={"traffic": spec.traffic, "slo": spec.slo})
    capacity = replica_capacity(asked, active.facts, RUNTIMES[active.plan.runtime].profile, serving.sizing)
    return LoadWatch(snapshot.owner.uid, spec, serving.sizing, capacity, serving.scale, endpoints)


def _endpoint(revision: str, pod: Json, runtime: Runtime) -> ScrapeTarget:
    address = pod_address(pod, "http", PORT)
    return ScrapeTarget(revision, pod["metadata"]["name"], address, runtime.metrics_path, runtime.metrics)
