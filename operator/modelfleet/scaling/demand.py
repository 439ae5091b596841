"""How many replicas one round of samples asks for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from modelfleet.api.spec import Autoscaling

# Below this demand the headroom tapers off: a spare replica would double a small service's cost.
_FULL_HEADROOM_REPLICAS = 4


class ScaleReason(StrEnum):
    PLANNED = "Planned"
    FIXED = "FixedReplicas"
    MINIMUM = "MinReplicas"
    MAXIMUM = "MaxReplicas"
    QUEUE = "QueueLength"
    KV = "KVUtilization"
    RUNNING = "RunningRequests"
    LOW_LOAD = "LowLoad"
    UNKNOWN = "LoadUnknown"
    KNOWN = "LoadKnown"


@dataclass(frozen=True)
class ScaleDecision:
    replicas: int
    reason: ScaleReason
    message: str


@dataclass(frozen=True)
class Load:
    """One pod's gauges. A figure that its engine does not export is None."""

    waiting: float
    running: float | None = None
    kv_utilization: float | None = None
    kv_cache_tokens: int | None = None


def wanted_replicas(
    samples: Sequence[Load | None], current: int, max_num_seqs: int, policy: Autoscaling
) -> ScaleDecision:
    """`samples` has an entry for each ready pod: None where the pod could not be read.

    Demand is a sum over pods, never a multiple of `current`, so pods that are still starting
    cannot make growth feed on itself.
    """
    loads = [load for load in samples if load is not None]
    if not loads:
        # A monitoring outage must not remove capacity.
        return ScaleDecision(
            current, ScaleReason.UNKNOWN, "no replica reports its load, so the count is held"
        )

    waiting = sum(load.waiting for load in loads)
    running = sum(load.running or 0 for load in loads)
    kv = [load.kv_utilization for load in loads if load.kv_utilization is not None]
    demand, reason = max(
        (waiting / policy.target_queue_length, ScaleReason.QUEUE),
        (sum(kv) / policy.target_kv_utilization, ScaleReason.KV),
        key=lambda signal: signal[0],
    )
    spare = policy.headroom * math.sqrt(demand) * min(1, demand / _FULL_HEADROOM_REPLICAS)
    replicas = math.ceil(round(demand + spare, 6))

    # An empty queue does not mean idle: keep what runs the present requests, and each silent pod.
    in_use = min(current, math.ceil(max(demand, running / max_num_seqs)) + len(samples) - len(loads))
    if in_use > replicas:
        replicas, reason = in_use, ScaleReason.RUNNING

    kv_text = (
        f"KV cache at {sum(kv) / len(kv):.0%}, target {policy.target_kv_utilization:.0%}"
        if kv
        else "the engine reports no KV use, so only the queue counts"
    )
    queue_text = (
        f"{waiting / len(loads):.3g} requests waiting a replica, target {policy.target_queue_length:g}"
    )
    return ScaleDecision(replicas, reason, f"{queue_text}; {kv_text}")
