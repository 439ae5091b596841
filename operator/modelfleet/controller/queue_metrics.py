"""How the operator itself is keeping up."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_BUCKETS_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120)


class QueueMetrics:
    def __init__(self, registry: CollectorRegistry | None) -> None:
        self.depth = Gauge(
            "modelfleet_operator_queue_depth", "Services waiting to be reconciled.", registry=registry
        )
        self.wait_seconds = Histogram(
            "modelfleet_operator_queue_wait_seconds",
            "From a change to the start of its reconcile.",
            buckets=_BUCKETS_SECONDS,
            registry=registry,
        )
        self.reconcile_seconds = Histogram(
            "modelfleet_operator_reconcile_seconds",
            "The length of a reconcile.",
            buckets=_BUCKETS_SECONDS,
            registry=registry,
        )
        self.errors = Counter(
            "modelfleet_operator_reconcile_errors",
            "Reconciles that failed and were retried.",
            registry=registry,
        )
