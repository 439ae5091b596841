"""Reads the fleet's metrics over a window from Prometheus."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from modelfleet.api.identity import ServiceKey
from modelfleet.measure.errors import MeasureError
from modelfleet.measure.status.inventory import Inventory
from modelfleet.measure.status.numbers import COUNTERS, Observed
from modelfleet.telemetry.metric_names import GAUGES, GPU_BUSY, MEMORY, RUNNING
from modelfleet.telemetry.prometheus import PrometheusClient, PrometheusError, readings_by, union_of
from modelfleet.telemetry.readings import MetricSeries, Reading

_SAMPLES = 30
_TIMEOUT_SECONDS = 60


async def query_prometheus(url: str, inventory: Inventory, seconds: float) -> dict[ServiceKey, Observed]:
    window, step = math.ceil(seconds), math.ceil(seconds / _SAMPLES)
    gauges = "|".join(name for name in GAUGES if name not in MEMORY)
    try:
        client = PrometheusClient(url, _TIMEOUT_SECONDS)
        found = await client.query(f'{{__name__=~"{gauges}"}}[{window}s:{step}s]')
        gains = await client.query(union_of({name: f"increase({name}[{window}s])" for name in COUNTERS}))
    except PrometheusError as error:
        raise MeasureError(f"Prometheus can't be read: {error}") from None
    found += [series._replace(values=[0, *series.values]) for series in gains]
    observed = sort_by_service(found, inventory, window, step)
    if unseen := [
        str(s.key) for s in inventory.services if s.status.ready_replicas and not observed[s.key].engines
    ]:
        inventory.notes.append(
            f"Prometheus has no engine metrics of {', '.join(unseen)}. See monitoring.podMonitors."
        )
    return observed


def sort_by_service(
    found: Sequence[MetricSeries], inventory: Inventory, seconds: float, step_seconds: float
) -> dict[ServiceKey, Observed]:
    """Give each series to the service that owns its pod, or that its `inferenceservice` label names."""
    owners = {
        (key.namespace, pod["metadata"]["name"]): key for key, pods in inventory.pods.items() for pod in pods
    }
    for series in found:
        kind, namespace, source = _source_of(series)
        if kind != "gpus" and (service := series.labels.get("inferenceservice")):
            owners.setdefault((namespace, source), ServiceKey(namespace, service))

    readings: dict[tuple[ServiceKey, str], list[Reading]] = defaultdict(list)
    for (kind, namespace, source), reading in readings_by(_source_of, found).items():
        if key := owners.get((namespace, source)):
            lived_seconds = len(reading.summed(*RUNNING)) * step_seconds
            readings[key, kind].append(replace(reading, seconds=min(lived_seconds or seconds, seconds)))
    return {
        key: Observed(seconds, readings[key, "engines"], readings[key, "gateways"], readings[key, "gpus"])
        for key in (service.key for service in inventory.services)
    }


def _source_of(series: MetricSeries) -> tuple[str, str, str]:
    """Return the kind of source, its namespace and its pod. A gateway pod is one source for each service."""
    labels = series.labels
    # A scrape without honorLabels renames what an exporter says of other pods.
    namespace = labels.get("exported_namespace") or labels.get("namespace", "")
    pod = labels.get("exported_pod") or labels.get("pod") or labels.get("instance", "")
    if series.name.startswith("modelfleet_gateway_"):
        return "gateways", namespace, f"{pod} {labels.get('inferenceservice')}"
    return "gpus" if series.name == GPU_BUSY else "engines", namespace, pod
