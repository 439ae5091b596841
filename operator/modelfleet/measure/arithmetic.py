"""Arithmetic on figures that may be unknown. An unknown figure is None, never zero."""

from collections.abc import Iterable, Sequence


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def mean(values: Sequence[float]) -> float | None:
    return ratio(sum(values), len(values))


def known_total(values: Iterable[float | None]) -> float | None:
    """Add up the known values. Return None if there are none."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None
