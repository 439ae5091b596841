"""Formats figures for people. A figure that is None reads as "unknown"."""

import math

from modelfleet.api.units import format_bytes

UNKNOWN = "unknown"


def seconds_text(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    return f"{number_text(seconds)} s" if seconds >= 1 else f"{number_text(seconds * 1000)} ms"


def number_text(number: float | None) -> str:
    """Format a number with at least three significant figures, and never an exponent."""
    if number is None:
        return UNKNOWN
    places = max(0, 2 - math.floor(math.log10(abs(number)))) if number else 0
    text = f"{number:,.{places}f}"
    return text.rstrip("0").rstrip(".") if places else text


def bytes_text(size_bytes: float | None) -> str:
    return UNKNOWN if size_bytes is None else format_bytes(int(size_bytes))


def share_text(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    # 99.6% is not all, and 0.4% is not none.
    return f"{share:.1%}" if 0 < share < 0.1 or 0.98 < share < 1 else f"{share:.0%}"
