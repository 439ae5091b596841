"""What a reconcile hands to the load monitor: whom to scrape, and what would be news."""

from dataclasses import dataclass

from modelfleet.api.base import Json
from modelfleet.api.spec import Spec
from modelfleet.controller.seen import Seen, true_condition
from modelfleet.controller.serving import Serving
from modelfleet.runtimes.base import PORT, MetricNames, Runtime
from modelfleet.runtimes.registry import RUNTIMES
from modelfleet.scaling.demand import ScaleDecision
from modelfleet.sizing.shape import Sizing


@dataclass(frozen=True)
class Endpoint:
    revision: str
    url: str
    metrics: MetricNames


@dataclass(frozen=True)
class LoadWatch:
    uid: str | None
    spec: Spec
    sizing: Sizing
    scale: ScaleDecision
    endpoints: list[Endpoint]


def load_watch(seen: Seen, spec: Spec, serving: Serving) -> LoadWatch:
    endpoints = [
        _endpoint(revision.name, pod, RUNTIMES[revision.data.plan.runtime])
        for revision in serving.revisions
        for pod in seen.pods_of(revision.name)
        if true_condition(pod, "Ready") and pod["status"].get("podIP")
    ]
    return LoadWatch(seen.owner.uid, spec, serving.sizing, serving.scale, endpoints)


def _endpoint(revision: str, pod: Json, runtime: Runtime) -> Endpoint:
    address = pod["status"]["podIP"]
    host = f"[{address}]" if ":" in address else address
    ports = (port for container in pod["spec"]["containers"] for port in container.get("ports", []))
    number = next((port["containerPort"] for port in ports if port.get("name") == "http"), PORT)
    return Endpoint(revision, f"http://{host}:{number}{runtime.metrics_path}", runtime.metrics)
