"""One pod's metrics, at a moment or over a window, from its own page or from Prometheus."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from modelfleet.telemetry.exposition import parse_lines
from modelfleet.telemetry.metric_names import GAUGES, RANK_LABELS, is_possible


class MetricSeries(NamedTuple):
    name: str
    labels: dict[str, str]
    values: list[float]
    """Its samples, oldest first."""

    @property
    def increase(self) -> float:
        """What a counter gained. A fall is a restart, which began again from zero."""
        return sum(new - old if new >= old else new for old, new in pairwise(self.values))


@dataclass(frozen=True)
class Reading:
    """One pod's series by name. Its methods take a figure's names, and use the first that the pod has."""

    seconds: float
    series: dict[str, list[MetricSeries]]
    impossible: frozenset[str] = frozenset()
    """The metrics that were left out of `series` because they had an impossible value."""

    @classmethod
    def from_series(cls, found: Iterable[MetricSeries], seconds: float = 0) -> "Reading":
        """Group series by name. One impossible value makes its whole metric unknown.

        Dropping only that series would count it as zero in a sum.
        """
        by_name, impossible = defaultdict(list), set()
        for series in found:
            by_name[series.name].append(series)
            if not all(is_possible(series.name, value) for value in series.values):
                impossible.add(series.name)
        kept = {name: group for name, group in by_name.items() if name not in impossible}
        return cls(seconds, kept, frozenset(impossible))

    def first_of(self, *names: str) -> list[MetricSeries]:
        """Return the series of one name only, since an engine may export both an old and a new one."""
        return next((self.series[name] for name in names if self.series.get(name)), [])

    def summed(self, *names: str, repeated_by: Collection[str] = RANK_LABELS) -> list[float]:
        """Return the sum of the series at each moment. A figure that every rank repeats counts once."""
        if len(found := self.first_of(*names)) == 1:
            return found[0].values
        groups = defaultdict(list)
        for series in found:
            own = frozenset(pair for pair in series.labels.items() if pair[0] not in repeated_by)
            groups[own].append(series.values)
        distinct = [map(max, zip(*repeats, strict=False)) for repeats in groups.values()]
        return [sum(values) for values in zip(*distinct, strict=False)]

    def highest(self, *names: str) -> list[float]:
        """Return the highest of the series at each moment."""
        return [max(values) for values in zip(*(s.values for s in self.first_of(*names)), strict=False)]

    def info(self, name: str) -> dict[str, str]:
        """Return the labels of an info metric, or none if the pod lacks it."""
        return next((series.labels for series in self.first_of(name)), {})

    def since_start(self) -> "Reading":
        """Return a copy in which each counter's increase is its whole count."""
        whole = {
            name: found if name in GAUGES else [s._replace(values=[0, s.values[-1]]) for s in found]
            for name, found in self.series.items()
        }
        return Reading(self.seconds, whole, self.impossible)

    def only(self, **labels: str) -> "Reading":
        """Return a copy with only the series that have these labels."""
        kept = {
            name: [series for series in found if labels.items() <= series.labels.items()]
            for name, found in self.series.items()
        }
        return Reading(self.seconds, kept, self.impossible)


def reading_of(scrapes: Sequence[tuple[float, str]]) -> Reading | None:
    """Join scrapes, each a time and a text, into a window. Return None with fewer than two readable ones."""
    parsed = [(at, samples) for at, text in scrapes if (samples := list(parse_lines(text)))]
    if len(parsed) < 2:
        return None
    joined: dict[object, MetricSeries] = {}
    for index, (_, samples) in enumerate(parsed):
        for key, (name, labels, value) in {(s[0], frozenset(s[1].items())): s for s in samples}.items():
            if key not in joined:
                is_new_counter = index > 0 and name not in GAUGES
                joined[key] = MetricSeries(name, labels, [0] if is_new_counter else [])
            joined[key].values.append(value)
    reading = Reading.from_series(joined.values(), parsed[-1][0] - parsed[0][0])
    return reading if reading.series else None


def increase(readings: Iterable[Reading], *names: str) -> float | None:
    """Return what a counter gained on all these pods, or None if none of them has it."""
    found = [series.increase for reading in readings for series in reading.first_of(*names)]
    return sum(found) if found else None


def whole_number(labels: dict[str, str], name: str) -> int | None:
    """Return a label's value if it is a whole number of at most nine digits."""
    value = labels.get(name, "")
    return int(value) if value.isdecimal() and len(value) < 10 else None
