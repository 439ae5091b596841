"""One pod's metrics over a window, whether they came from its own `/metrics` or from Prometheus."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from prometheus_client.parser import text_string_to_metric_families

from modelfleet.runtimes.registry import RUNTIMES

_DIALECTS = [runtime.metrics for runtime in RUNTIMES.values() if runtime.metrics]
WAITING = tuple(dict.fromkeys(name for names in _DIALECTS for name in names.waiting))
RUNNING = tuple(dict.fromkeys(name for names in _DIALECTS for name in names.running))
KV_USED = tuple(dict.fromkeys(name for names in _DIALECTS for name in names.kv_utilization))
_RANK_LABELS = {label for names in _DIALECTS for label in names.repeated_by}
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
_HITS = tuple(
    dict.fromkeys(
        ["vllm:prefix_cache_hits_total", *(name for names in _DIALECTS for name in names.cached_tokens)]
    )
)
_ASKED = tuple(
    dict.fromkeys(
        ["vllm:prefix_cache_queries_total", *(n for names in _DIALECTS for n in names.prompt_tokens)]
    )
)
PRESSURE_COUNTERS = (STEP_SECONDS, STEPS, STEP_TOKENS, PREEMPTIONS, *_HITS, *_ASKED)


@dataclass(frozen=True)
class MetricSeries:
    labels: dict[str, str]
    values: list[float]
    """Oldest first."""

    @property
    def increase(self) -> float:
        """Of a counter, which a restart puts back to zero."""
        return sum(new - old if new >= old else new for old, new in pairwise(self.values))


@dataclass(frozen=True)
class Reading:
    seconds: float
    series: dict[str, list[MetricSeries]]

    def first_of(self, *names: str) -> list[MetricSeries]:
        """Old and new names may both be exported, and must not be added."""
        return next((self.series[name] for name in names if self.series.get(name)), [])

    def summed(self, *names: str) -> list[float]:
        """A figure that each rank repeats counts once."""
        groups = defaultdict(list)
        for series in self.first_of(*names):
            own = frozenset(pair for pair in series.labels.items() if pair[0] not in _RANK_LABELS)
            groups[own].append(series.values)
        distinct = [map(max, zip(*repeats, strict=False)) for repeats in groups.values()]
        return [sum(values) for values in zip(*distinct, strict=False)]

    def highest(self, *names: str) -> list[float]:
        return [max(values) for values in zip(*(s.values for s in self.first_of(*names)), strict=False)]

    def info(self, name: str) -> dict[str, str]:
        return next((series.labels for series in self.first_of(name)), {})

    def since_start(self) -> "Reading":
        """With each counter's whole count as its increase."""
        whole = {
            name: [MetricSeries(s.labels, [0, s.values[-1]]) for s in found]
            for name, found in self.series.items()
        }
        return Reading(self.seconds, whole | {name: self.series[name] for name in GAUGES if name in whole})

    def only(self, **labels: str) -> "Reading":
        kept = {
            name: [series for series in found if labels.items() <= series.labels.items()]
            for name, found in self.series.items()
        }
        return Reading(self.seconds, kept)


def increase(readings: Iterable[Reading], *names: str) -> float | None:
    found = [series.increase for reading in readings for series in reading.first_of(*names)]
    return sum(found) if found else None


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def prefix_hit_rate(engines: Sequence[Reading]) -> float | None:
    return ratio(increase(engines, *_HITS), increase(engines, *_ASKED))


def mean(values: Sequence[float]) -> float | None:
    return ratio(sum(values), len(values))


def wanted_lines(text: str, counters: Iterable[str]) -> str:
    """Parsing is slow, so it waits until a run is over, and gets only these."""
    names = (*GAUGES, *counters)
    return "\n".join(line for line in text.splitlines() if line.startswith(names))


def reading_of(scrapes: Sequence[tuple[float, str]]) -> Reading | None:
    """From each scrape's time and text. None with fewer than two that can be read."""
    parsed = [(at, samples) for at, text in scrapes if (samples := _samples(text))]
    if len(parsed) < 2:
        return None
    series: dict[str, list[MetricSeries]] = defaultdict(list)
    for key in dict.fromkeys(key for _, samples in parsed for key in samples):
        values = [samples[key] for _, samples in parsed if key in samples]
        is_new_counter = key not in parsed[0][1] and key[0] not in GAUGES
        series[key[0]].append(MetricSeries(dict(key[1]), [0, *values] if is_new_counter else values))
    return Reading(parsed[-1][0] - parsed[0][0], dict(series))


def _samples(text: str) -> dict[tuple[str, tuple[tuple[str, str], ...]], float]:
    try:
        return {
            (sample.name, tuple(sorted(sample.labels.items()))): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if math.isfinite(sample.value) and sample.value >= 0
        }
    except (ValueError, IndexError):
        return {}
