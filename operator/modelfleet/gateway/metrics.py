"""Exports request counts and latencies as clients see them, by service and by key name."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from modelfleet.api.identity import ServiceKey
from modelfleet.gateway.errors import RequestOutcome
from modelfleet.gateway.pools import Pools
from modelfleet.gateway.record import RequestRecord

_PREFIX = "modelfleet_gateway_"
_SERVICE = ("namespace", "inferenceservice")
_WAITS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 30, 60, 120, 300, 600)
_GAPS = (0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5)


class GatewayMetrics(Collector):
    def __init__(self, pools: Pools, is_in_sync: Callable[[], bool]) -> None:
        self._pools = pools
        self._is_in_sync = is_in_sync
        self._families: list[Counter | Histogram] = []
        self._callers: set[tuple[str, str, str]] = set()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._requests = self._counter("requests", "Requests that have ended.", "outcome")
        self._retries = self._counter("retries", "Times that a request was sent again.")
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of answered requests.")
        self._output_tokens = self._counter("output_tokens", "Tokens generated.")
        self._first_token = self._seconds(
            "time_to_first_token", "Time from a streamed request's arrival to its first token.", _WAITS
        )
        self._per_token = self._seconds(
            "time_per_output_token", "Each stream's mean time between tokens.", _GAPS
        )
        self._queue = self._seconds("queue", "Time held at the gateway.", _WAITS)
        self._duration = self._seconds(
            "request_duration", "Time from arrival to a successful answer's end.", _WAITS
        )
        pools.on_removal = self._forget

    def add(self, record: RequestRecord) -> None:
        # Only names that exist become labels, so callers can't add series.
        namespace, name = record.service if record.service in self._pools.by_key else ("", "")
        labels = (namespace, name, record.key_name)
        if labels not in self._callers:
            self._callers.add(labels)
            # `rate` misses the first event of a series that doesn't start at zero.
            for outcome in RequestOutcome:
                self._requests.labels(*labels, outcome)
        self._requests.labels(*labels, record.outcome).inc()
        if not name:
            return
        self._retries.labels(*labels).inc(record.retries)
        self._prompt_tokens.labels(*labels).inc(record.usage.prompt_tokens or 0)
        self._output_tokens.labels(*labels).inc(record.usage.output_tokens or 0)
        for histogram, seconds in (
            (self._first_token, record.first_token_seconds),
            (self._per_token, record.seconds_per_token),
            (self._queue, record.queue_seconds),
            (
                self._duration,
                record.ended_at - record.arrived_at if record.outcome == RequestOutcome.OK else None,
            ),
        ):
            if seconds is not None:
                histogram.labels(*labels).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        held, in_flight, ready = (
            GaugeMetricFamily(_PREFIX + name, text, labels=_SERVICE)
            for name, text in (
                ("held_requests", "Requests waiting at this pod."),
                ("in_flight_requests", "Requests that this pod has at replicas."),
                ("ready_replicas", "Replicas that are ready and that this pod can reach."),
            )
        )
        for key, pool in list(self._pools.by_key.items()):  # A scrape has its own thread.
            held.add_metric(key, len(pool.held))
            in_flight.add_metric(key, pool.in_flight)
            ready.add_metric(key, len(pool.live))
        yield from (held, in_flight, ready)
        text = "1 while this pod follows the API server, and 0 while it can't."
        yield GaugeMetricFamily(f"{_PREFIX}cluster_in_sync", text, self._is_in_sync())

    def _forget(self, service: ServiceKey) -> None:
        """Remove a deleted service's series."""
        self._callers = {labels for labels in self._callers if labels[:2] != service}
        for family in self._families:
            family.remove_by_labels(dict(zip(_SERVICE, service, strict=True)))

    def _counter(self, name: str, text: str, *more_labels: str) -> Counter:
        family = Counter(_PREFIX + name, text, (*_SERVICE, "key", *more_labels), registry=self.registry)
        self._families.append(family)
        return family

    def _seconds(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        labels = (*_SERVICE, "key")
        family = Histogram(f"{_PREFIX}{name}_seconds", text, labels, registry=self.registry, buckets=buckets)
        self._families.append(family)
        return family
