"""An engine's metrics, read as a load."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from modelfleet.runtimes.base import MetricNames
from modelfleet.scaling.load import PodLoad, TokenRates

# These keep the scaler's arithmetic finite whatever an engine prints.
_LARGEST_GAUGE = 1e9
_LARGEST_COUNTER = 1e18

Point = tuple[str, dict[str, str], float]
"""A metric's name, labels and value."""


@dataclass(frozen=True)
class TokenCounts:
    prompt: float
    """With those that were found in the prefix cache."""
    generated: float
    cached: float

    def rates_since(self, before: "TokenCounts", seconds: float) -> TokenRates | None:
        """None if the engine has restarted in between."""
        prompt, generated = self.prompt - before.prompt, self.generated - before.generated
        cached = self.cached - before.cached
        if min(prompt, generated, cached) < 0 or seconds <= 0:
            return None
        return TokenRates(max(0, prompt - cached) / seconds, generated / seconds, cached / seconds)


class PodMetrics:
    """One pod's metrics, by name."""

    def __init__(self, points: Iterable[Point], names: MetricNames) -> None:
        self._names = names
        self._points: dict[str, list[Point]] = defaultdict(list)
        for point in points:
            if math.isfinite(point[2]) and point[2] >= 0:
                self._points[point[0]].append(point)

    @classmethod
    def parse(cls, text: str, names: MetricNames) -> "PodMetrics":
        wanted = (*gauge_names(names), *counter_names(names))
        # Histograms are most of the text, and parsing them would be most of the operator's work.
        lines = [line for line in text.splitlines() if line.startswith(wanted)]
        try:
            families = text_string_to_metric_families("\n".join(lines))
            return cls([(s.name, s.labels, s.value) for family in families for s in family.samples], names)
        except (ValueError, IndexError):
            return cls([], names)

    def load(self) -> PodLoad | None:
        """None where the queue length that the engine should export is missing: unknown, not idle."""
        names = self._names
        waiting, running = self._values(names.waiting), self._values(names.running)
        if names.waiting and not waiting:
            return None
        kv = self._values(names.kv_utilization)
        return PodLoad(
            waiting=sum(waiting) if waiting else None,
            running=sum(running) if running else None,
            kv_utilization=min(1, max(kv)) if kv else None,
            kv_cache_tokens=self._kv_cache_tokens(),
        )

    def _kv_cache_tokens(self) -> int | None:
        if factors := [max(self._values(aliases), default=0) for aliases in self._names.cache_factors]:
            return int(min(math.prod(factors), _LARGEST_GAUGE)) or None
        return next((_capacity_tokens(p[1]) for p in self._points[self._names.cache_info]), None)

    def token_counts(self) -> TokenCounts | None:
        names = self._names
        prompt, generated, cached = (
            self._values(aliases, _LARGEST_COUNTER)
            for aliases in (names.prompt_tokens, names.generated_tokens, names.cached_tokens)
        )
        return TokenCounts(sum(prompt), sum(generated), sum(cached)) if prompt else None

    def _values(self, aliases: tuple[str, ...], largest: float = _LARGEST_GAUGE) -> list[float]:
        found = ([point for point in self._points[name] if point[2] <= largest] for name in aliases)
        distinct: dict[object, float] = {}
        repeats = self._names.repeated_by
        for index, (_, labels, value) in enumerate(next(filter(None, found), [])):
            key = frozenset(item for item in labels.items() if item[0] not in repeats) if repeats else index
            distinct[key] = max(value, distinct.get(key, 0))
        return list(distinct.values())


def gauge_names(names: MetricNames) -> tuple[str, ...]:
    sizes = (names.cache_info, *(name for aliases in names.cache_factors for name in aliases))
    return tuple(filter(None, (*names.waiting, *names.running, *names.kv_utilization, *sizes)))


def counter_names(names: MetricNames) -> tuple[str, ...]:
    return *names.prompt_tokens, *names.generated_tokens, *names.cached_tokens


def read_load(text: str, names: MetricNames) -> PodLoad | None:
    return PodMetrics.parse(text, names).load()


def _capacity_tokens(labels: dict[str, str]) -> int | None:
    def number(name: str) -> int:
        value = labels.get(name, "")
        return int(value) if value.isdecimal() and len(value) < 10 else 0

    return number("kv_cache_size_tokens") or number("num_gpu_blocks") * number("block_size") or None
