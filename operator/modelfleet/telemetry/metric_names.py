"""The metrics that modelfleet reads. A tuple holds one figure's names in all runtimes, best first."""

from collections.abc import Iterable
from itertools import chain

from modelfleet.runtimes.registry import RUNTIMES


def _joined(groups: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(chain.from_iterable(groups)))


_DIALECTS = [runtime.metrics for runtime in RUNTIMES.values()]
RANK_LABELS = _joined(names.repeated_by for names in _DIALECTS)

WAITING = _joined(names.waiting for names in _DIALECTS)
RUNNING = _joined(names.running for names in _DIALECTS)
KV_USED = _joined(names.kv_utilization for names in _DIALECTS)
ENGINE_INFO = "modelfleet:engine_info"
CACHE_INFO = "vllm:cache_config_info"
RESIDENT_BYTES = "process_resident_memory_bytes"
GATEWAY_HELD = "modelfleet_gateway_held_requests"
GPU_BUSY = "DCGM_FI_DEV_GPU_UTIL"
GPU_USED_MIB = "DCGM_FI_DEV_FB_USED"
MEMORY = (RESIDENT_BYTES, GPU_USED_MIB)
GAUGES = (*WAITING, *RUNNING, *KV_USED, ENGINE_INFO, CACHE_INFO, *MEMORY, GATEWAY_HELD, GPU_BUSY)

STEP_SECONDS = "modelfleet:step_seconds_total"
STEPS = "vllm:iteration_tokens_total_count"
STEP_TOKENS = "vllm:iteration_tokens_total_sum"
PREEMPTIONS = "vllm:num_preemptions_total"
# Each runtime's cached tokens are a part of its prompt tokens.
PREFIX_HITS = _joined([["vllm:prefix_cache_hits_total"], *(names.cached_tokens for names in _DIALECTS)])
PREFIX_QUERIES = _joined([["vllm:prefix_cache_queries_total"], *(names.prompt_tokens for names in _DIALECTS)])
PRESSURE_COUNTERS = (STEP_SECONDS, STEPS, STEP_TOKENS, PREEMPTIONS, *PREFIX_HITS, *PREFIX_QUERIES)

LARGEST_COUNT = 1e9
"""The most requests, cache tokens or tokens a second that a pod is believed to have."""
LARGEST_TOTAL = 1e18
_LARGEST = {
    **dict.fromkeys((*WAITING, *RUNNING, GATEWAY_HELD, GPU_USED_MIB), LARGEST_COUNT),
    **dict.fromkeys(KV_USED, 2),  # A share of the cache. A little over 1 is read as full.
    GPU_BUSY: 100,
}


def is_possible(name: str, value: float) -> bool:
    """Return whether a metric can have this value: it is not negative, NaN, infinite or absurdly large."""
    return 0 <= value <= _LARGEST.get(name, LARGEST_TOTAL)
