"""Plots throughput against latency, as inline SVG."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

from modelfleet.measure.wording import number_text, seconds_text

_WIDTH, _HEIGHT = 520, 330
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 496, 22, 280
_SHAPES = {
    "low": "M0-5.5 5.5 4H-5.5z",
    "target": "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
    "saturating": "M-4.5-4.5h9v9h-9z",
}


class Point(NamedTuple):
    level: str
    seconds: float
    tokens_per_second: float
    is_inside: bool
    is_knee: bool
    hint: str


class Line(NamedTuple):
    colour: str
    points: list[Point]


def marker(level: str) -> str:
    return f'<svg class="key" viewBox="-7 -7 14 14"><path d="{_SHAPES[level]}" fill="currentColor"/></svg>'


def plot(lines: Sequence[Line], latency: str, slo_seconds: float | None) -> str:
    points = [point for line in lines for point in line.points]
    if not points:
        return ""
    times = [point.seconds for point in points] + ([slo_seconds] if slo_seconds else [])
    x_ticks, y_ticks = _log_ticks(min(times), max(times)), _ticks(max(p.tokens_per_second for p in points))

    def x_of(seconds: float) -> float:
        share = math.log(max(seconds, x_ticks[0]) / x_ticks[0]) / math.log(x_ticks[-1] / x_ticks[0])
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def y_of(rate: float) -> float:
        return round(_BOTTOM - rate / y_ticks[-1] * (_BOTTOM - _TOP), 1)

    parts = []
    if slo_seconds:
        edge = x_of(slo_seconds)
        parts += [
            f'<path class="outside" d="M{edge} {_TOP}H{_RIGHT}V{_BOTTOM}H{edge}z"/>',
            f'<path class="slo" d="M{edge} {_TOP}V{_BOTTOM}"/>',
            _text(min(max(edge, _LEFT + 30), _RIGHT - 20), _TOP - 7, f"SLO {seconds_text(slo_seconds)}"),
        ]
    for tick in x_ticks:
        parts += [f'<path class="grid" d="M{x_of(tick)} {_TOP}V{_BOTTOM}"/>']
        parts += [_text(x_of(tick), _BOTTOM + 17, seconds_text(tick))]
    for tick in y_ticks:
        parts += [f'<path class="grid" d="M{_LEFT} {y_of(tick)}H{_RIGHT}"/>']
        parts += [_text(_LEFT - 6, y_of(tick) + 4, number_text(tick), "end")]
    parts += [
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 10, f"{latency} (log scale)"),
        f'<g transform="rotate(-90)">{_text(-(_TOP + _BOTTOM) / 2, 13, "Output tokens a second")}</g>',
        *(_line(line, x_of, y_of) for line in lines),
    ]
    label = escape(f"Throughput against {latency}")
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>'


def _line(line: Line, x_of: Callable[[float], float], y_of: Callable[[float], float]) -> str:
    places = [f"{x_of(point.seconds)} {y_of(point.tokens_per_second)}" for point in line.points]
    marks = "".join(
        f'<g transform="translate({place})"><title>{escape(point.hint)}</title>'
        + '<circle class="knee" r="11"/>' * point.is_knee
        + f'<path d="{_SHAPES[point.level]}" fill="{line.colour if point.is_inside else "white"}"/></g>'
        for place, point in zip(places, line.points, strict=True)
    )
    path = f'<polyline fill="none" points="{" ".join(places)}"/>'
    return f'<g stroke="{line.colour}" stroke-width="1.8">{path}{marks}</g>'


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _ticks(highest: float) -> list[float]:
    highest = max(highest, 0.01) * 1.05
    unit = 10.0 ** math.floor(math.log10(highest / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _log_ticks(lowest: float, highest: float) -> list[float]:
    lowest, highest = max(lowest, 1e-4) / 1.1, max(highest, 1e-4) * 1.1
    factors = (1, 2, 5) if highest / lowest < 100 else (1,)
    powers = range(math.floor(math.log10(lowest)), math.ceil(math.log10(highest)) + 1)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    first = max(index for index, tick in enumerate(ticks) if tick <= lowest)
    return ticks[first : 1 + next(index for index, tick in enumerate(ticks) if tick >= highest)]
