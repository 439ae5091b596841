"""What only the operator knows of each service, for the dashboard and the alerts."""

import logging
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from modelfleet.api import kinds
from modelfleet.api.settings import Settings
from modelfleet.api.spec import Spec
from modelfleet.api.status import Status
from modelfleet.api.units import duration_seconds
from modelfleet.controller.cache import Found, ObjectCache
from modelfleet.decide.holdings import holdings_of
from modelfleet.hardware.cards import Catalogue
from modelfleet.scaling.replicas import most_replicas

_GAUGES = {
    "ready_replicas": "Pods that take requests.",
    "desired_replicas": "Replicas that the service should have.",
    "max_replicas": "The most that autoscaling may ask for. Absent while spec.replicas is set.",
    "gpus": "GPUs that its pods hold.",
    "cost_per_hour": "Of those GPUs, at the chart's prices. Absent without a price.",
    "slo_ttft_seconds": "spec.slo.ttft.",
    "slo_tpot_seconds": "spec.slo.tpot.",
}

log = logging.getLogger(__name__)


class ServiceMetrics(Collector):
    """Reads the cache, so it must be collected on the event loop."""

    def __init__(self, cache: ObjectCache, settings: Settings) -> None:
        self._cache = cache
        self._catalogue = Catalogue(settings)

    def collect(self) -> Iterator[Metric]:
        families = {
            name: GaugeMetricFamily(
                f"modelfleet_service_{name}", text, labels=("namespace", "inferenceservice")
            )
            for name, text in _GAUGES.items()
        }
        for key in sorted(self._cache.services()):
            try:
                values = dict(self._values(self._cache.objects(key)))
            except (ValueError, KeyError):  # Its status says what is wrong, and the others must still show.
                log.debug("%s: has no metrics", key, exc_info=True)
                continue
            for name, value in values.items():
                families[name].add_metric(key, value)
        yield from families.values()

    def _values(self, found: Found) -> Iterator[tuple[str, float]]:
        for resource in found[kinds.INFERENCE_SERVICES]:
            spec, status = (
                Spec.model_validate(resource["spec"]),
                Status.model_validate(resource.get("status", {})),
            )
            holdings = holdings_of(found[kinds.PODS], found[kinds.REVISIONS], self._catalogue)
            yield "ready_replicas", status.ready_replicas
            yield "gpus", holdings.gpus
            if holdings.cost_per_hour is not None:
                yield "cost_per_hour", holdings.cost_per_hour
            if status.scaling:
                yield "desired_replicas", status.scaling.desired_replicas
            if status.plan and spec.replicas is None:
                yield "max_replicas", most_replicas(spec, status.plan)
            for name, limit in (("ttft", spec.slo.ttft), ("tpot", spec.slo.tpot)):
                if limit:
                    yield f"slo_{name}_seconds", duration_seconds(limit)
