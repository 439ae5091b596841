"""What a reconcile hands to the load monitor: whom to scrape, and what would be news."""

from dataclasses import dataclass

from modelfleet.api.base import Json
from modelfleet.api.spec import Spec
from modelfleet.controller.scrape import Endpoint
from modelfleet.controller.seen import Seen, pod_address
from modelfleet.controller.serving import Serving
from modelfleet.runtimes.base import PORT, Runtime
from modelfleet.runtimes.registry import RUNTIMES
from modelfleet.scaling.capacity import ReplicaCapacity, replica_capacity
from modelfleet.scaling.demand import ScaleDecision
from modelfleet.sizing.shape import Sizing


@dataclass(frozen=True)
class LoadWatch:
    uid: str | None
    spec: Spec
    sizing: Sizing
    capacity: ReplicaCapacity
    scale: ScaleDecision
    endpoints: list[Endpoint]


def load_watch(seen: Seen, spec: Spec, serving: Serving) -> LoadWatch:
    endpoints = [
        _endpoint(revision.name, pod, RUNTIMES[revision.data.plan.runtime])
        for revision in serving.revisions
        if not revision.on_trial
        for pod in seen.ready_pods_of(revision.name)
    ]
    active = serving.active.data
    # The pods are the revision's, whatever the spec now says of the engine.
    asked = active.planned_for.model_copy(update={"traffic": spec.traffic, "slo": spec.slo})
    capacity = replica_capacity(asked, active.facts, RUNTIMES[active.plan.runtime].profile, serving.sizing)
    return LoadWatch(seen.owner.uid, spec, serving.sizing, capacity, serving.scale, endpoints)


def _endpoint(revision: str, pod: Json, runtime: Runtime) -> Endpoint:
    address = pod_address(pod, "http", PORT)
    return Endpoint(revision, pod["metadata"]["name"], address, runtime.metrics_path, runtime.metrics)
