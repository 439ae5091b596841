"""The fleet's metrics over a window, from Prometheus."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable

from prometheus_api_client.exceptions import PrometheusApiClientException
from prometheus_api_client.prometheus_connect import PrometheusConnect
from urllib3.util import Retry

from modelfleet.api.base import Json
from modelfleet.api.identity import ServiceKey
from modelfleet.measure.errors import MeasureError
from modelfleet.measure.readings import GAUGES, GPU_BUSY, MEMORY, RUNNING, MetricSeries, Reading
from modelfleet.measure.status.inventory import Inventory
from modelfleet.measure.status.numbers import COUNTERS, Observed

_SAMPLES = 30
_TIMEOUT_SECONDS = 60
_NAME_LABEL = "modelfleet_metric"
# requests raises OSError; the rest are for an answer that is not Prometheus's.
_FAULTS = (PrometheusApiClientException, OSError, ValueError, LookupError, TypeError)

Named = dict[str, list[MetricSeries]]


async def query_prometheus(url: str, fleet: Inventory, seconds: float) -> dict[ServiceKey, Observed]:
    window, step = math.ceil(seconds), math.ceil(seconds / _SAMPLES)
    gauges = "|".join(name for name in GAUGES if name not in MEMORY)
    # `or` would drop series that differ only in their names.
    increases = " or ".join(
        f'label_replace(increase({name}[{window}s]), "{_NAME_LABEL}", "{name}", "", "")'
        for name in sorted(set(COUNTERS))
    )

    def ask() -> list[Json]:
        client = PrometheusConnect(
            url.rstrip("/"), retry=Retry(total=0), timeout=_TIMEOUT_SECONDS, method="POST"
        )
        return [
            *client.custom_query(f'{{__name__=~"{gauges}"}}[{window}s:{step}s]'),
            *client.custom_query(increases),
        ]

    try:
        observed = sort_results(await asyncio.to_thread(ask), fleet, window, step)
    except _FAULTS as error:
        raise MeasureError(f"Prometheus can't be read: {str(error)[:300]}") from None
    if unseen := [
        str(s.key) for s in fleet.services if s.status.ready_replicas and not observed[s.key].engines
    ]:
        fleet.notes.append(
            f"Prometheus has no engine metrics of {', '.join(unseen)}. See monitoring.podMonitors."
        )
    return observed


def sort_results(
    results: Iterable[Json], fleet: Inventory, seconds: float, step: float
) -> dict[ServiceKey, Observed]:
    owners = {
        (key.namespace, pod["metadata"]["name"]): key for key, pods in fleet.pods.items() for pod in pods
    }
    by_job: dict[tuple[str, str, str], dict[str, Named]] = defaultdict(
        lambda: defaultdict(lambda: defaultdict(list))
    )
    for result in results:
        labels = result["metric"]
        name = labels.get(_NAME_LABEL) or labels["__name__"]
        kind = (
            "gpus"
            if name == GPU_BUSY
            else "gateways"
            if name.startswith("modelfleet_gateway_")
            else "engines"
        )
        # A scrape without honorLabels renames what an exporter says of other pods.
        namespace = labels.get("exported_namespace") or labels.get("namespace", "")
        pod = labels.get("exported_pod") or labels.get("pod") or labels.get("instance", "")
        if service := labels.get("inferenceservice"):
            owners.setdefault(
                (namespace, pod if kind == "engines" else f"{pod} {service}"), ServiceKey(namespace, service)
            )
        samples = result.get("values") or [(0, 0), result["value"]]
        values = [float(value) for _, value in samples if math.isfinite(float(value))]
        source = f"{pod} {service}" if kind == "gateways" else pod
        by_job[kind, namespace, source][labels.get("job", "")][name].append(MetricSeries(labels, values))

    found: dict[ServiceKey, dict[str, list[Reading]]] = defaultdict(lambda: defaultdict(list))
    for (kind, namespace, source), jobs in by_job.items():
        if key := owners.get((namespace, source)):
            series: Named = max(jobs.values(), key=len)  # Two jobs that scrape one pod must not double it.
            lived = len(Reading(0, series).summed(*RUNNING)) * step
            found[key][kind].append(Reading(min(lived or seconds, seconds), series))
    return {
        s.key: Observed(seconds, found[s.key]["engines"], found[s.key]["gateways"], found[s.key]["gpus"])
        for s in fleet.services
    }
