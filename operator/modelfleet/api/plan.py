"""`status.plan`: how a service was sized, and why."""

from pydantic import Field

from modelfleet.api.base import Record


class RejectedChoice(Record):
    gpu: str
    """The card."""
    gpus_per_replica: int | None = None
    """The GPUs a replica that were tried."""
    reason: str
    """Why it was not chosen."""


class Plan(Record):
    runtime: str
    """The engine that was planned for."""
    gpu: str | None = None
    """The card; absent on the CPU."""
    gpus_per_replica: int
    """GPUs in each replica; 0 on the CPU."""
    replicas: int
    """Replicas that the peak needs."""
    concurrency: int
    """Requests in flight at the peak."""
    concurrency_per_replica: int
    """Requests that one replica holds."""
    weights_bytes: int
    """Weights, on each GPU."""
    kv_cache_bytes: int
    """The KV cache, on each GPU."""
    overhead_bytes: int
    """Activations and the runtime's own memory, on each GPU."""
    kv_bytes_per_token: int
    """KV cache that one token takes, on each GPU."""
    kv_cache_tokens: int
    """Tokens that a replica's KV cache holds: the best estimate, before any safety margin."""
    rule_of_thumb_bytes: int
    """The whole service by the usual formula: weights and KV cache, plus 15%."""
    max_model_len: int
    """Longest prompt plus response, in tokens."""
    max_num_seqs: int
    """Most requests that a replica runs at once."""
    max_num_batched_tokens: int
    """Most tokens in one step."""
    request_bytes: int | None = None
    """KV cache that a request of the mean size takes, on each GPU."""
    short_bytes: int | None = None
    """For a choice that does not fit, the memory that each GPU lacks."""
    memory_bytes: int | None = None
    """All the memory of each GPU; on the CPU, the pod's limit."""
    gpu_memory_utilization: float | None = None
    """Share of each GPU's memory that the engine takes."""
    limited_by: str | None = None
    """What caps concurrencyPerReplica: `memory`, `slo` or `maxNumSeqs`."""
    price_per_hour: float | None = None
    """The peak's GPUs, at the chart's prices."""
    assumptions: list[str] = Field([])
    """What was defaulted or estimated."""
    warnings: list[str] = Field([])
    """What was asked for and may not be met."""
    advice: list[str] = Field([])
    """Changes that would fit or hold more, the least costly first."""
    rejected: list[RejectedChoice] = Field([])
    """Other choices, each with its reason."""


class Unplannable(Exception):
    """No pod can serve this spec. The message names the cause and what to change."""

    def __init__(self, reason: str, message: str, closest: Plan | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.closest = closest
