"""Reads the whole fleet's load from Prometheus, in one query a round."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from prometheus_api_client.exceptions import PrometheusApiClientException
from prometheus_api_client.prometheus_connect import PrometheusConnect
from urllib3.util import Retry

from modelfleet.api.base import Json
from modelfleet.decide.load_watch import ScrapeTarget
from modelfleet.runtimes.base import MetricNames
from modelfleet.scaling.load import PodLoad
from modelfleet.telemetry.gauges import PodMetrics, Point, TokenCounts, counter_names, gauge_names

_TIMEOUT_SECONDS = 4
# Prometheus would answer with samples up to five minutes old, as it does just after its own restart.
_FRESH_SECONDS = 75
_RATE_SECONDS = 150
_NAME_LABEL = "modelfleet_metric"
# requests raises OSError; the rest are for an answer that is not Prometheus's.
_FAULTS = (PrometheusApiClientException, OSError, ValueError, LookupError, TypeError)

log = logging.getLogger(__name__)


class FleetSeries:
    """One answer. A pod's series are those with its `namespace` and `pod`, or its address as `instance`."""

    def __init__(self, results: list[Json]) -> None:
        self._by_job: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
        for result in results:
            labels = result["metric"]
            pod = "namespace" in labels and "pod" in labels and f"{labels['namespace']}/{labels['pod']}"
            point = labels[_NAME_LABEL], labels, float(result["value"][1])
            self._by_job[pod or labels.get("instance", "")][labels.get("job", "")].append(point)

    def load(self, namespace: str, endpoint: ScrapeTarget) -> PodLoad | None:
        jobs = self._by_job.get(f"{namespace}/{endpoint.pod}") or self._by_job.get(endpoint.address, {})
        # Two jobs that scrape one pod must not double its load.
        fullest: list[Point] = max(jobs.values(), key=len) if jobs else []
        series = PodMetrics(fullest, endpoint.metrics)
        load, per_second = series.load(), series.token_counts()
        if load is None or per_second is None:
            return load
        return replace(load, rates=per_second.rates_since(TokenCounts(0, 0, 0), 1))


class PrometheusClient:
    def __init__(self, url: str) -> None:
        self._client = PrometheusConnect(
            url.rstrip("/"), retry=Retry(total=0), timeout=_TIMEOUT_SECONDS, method="POST"
        )
        self._is_failing = False

    async def read(self, metrics: Iterable[MetricNames]) -> FleetSeries | None:
        if not (query := fleet_query(metrics)):
            return FleetSeries([])
        try:
            series = await asyncio.to_thread(lambda: FleetSeries(self._client.custom_query(query)))
        except _FAULTS as error:
            if not self._is_failing:
                log.warning("Prometheus cannot be read, so no service shrinks: %.300r", error)
            self._is_failing = True
            return None
        self._is_failing = False
        return series


def fleet_query(metrics: Iterable[MetricNames]) -> str:
    terms = {}
    for names in metrics:
        for name in gauge_names(names):
            terms[name] = f"{name} and time() - timestamp({name}) < {_FRESH_SECONDS}"
        for name in counter_names(names):
            terms[name] = f"irate({name}[{_RATE_SECONDS}s])"
    # `or` would drop series that differ only in their names.
    return " or ".join(
        f'label_replace({term}, "{_NAME_LABEL}", "{name}", "", "")' for name, term in sorted(terms.items())
    )
