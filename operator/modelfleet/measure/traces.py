"""Reads and scales request traces: Azure's CSV, Mooncake's JSON Lines, and tables like them."""

import math
import random
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from modelfleet.measure.errors import MeasureError, errors_at
from modelfleet.measure.rows import Row, parse_rows, read_text

PREFIX_BLOCK_TOKENS = 512
MAX_REQUESTS = 5_000_000
MAX_TOKENS = 2**24
_NEIGHBOURS = 32

_TIME, _SECONDS, _PROMPT, _OUTPUT, _BLOCKS = (
    "TIMESTAMP",
    "seconds",
    "ContextTokens",
    "GeneratedTokens",
    "hash_ids",
)
_FIELDS = {
    **dict.fromkeys(("timestamp", "timestampms"), _TIME),
    **dict.fromkeys(("seconds", "arrivalseconds"), _SECONDS),
    **dict.fromkeys(("contexttokens", "inputlength", "prompttokens", "inputtokens"), _PROMPT),
    **dict.fromkeys(("generatedtokens", "outputlength", "outputtokens", "completiontokens"), _OUTPUT),
    "hashids": _BLOCKS,
}
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([, '\u00a0\u202f][0-9]{3})+")
_GROUPED_OR_DECIMAL = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")


class TraceRequest(NamedTuple):
    arrival_seconds: float
    """The time since the first request."""
    prompt_tokens: int
    output_tokens: int
    prefix_blocks: tuple[int, ...] = ()
    """An id for each block of the prompt, if the trace has them. Equal ids are equal prefixes."""


def read_trace(path: Path) -> list[TraceRequest]:
    """Return the requests in order of arrival, or raise a MeasureError that names the file and line."""
    with errors_at(path):
        rows = parse_rows(read_text(path), _FIELDS.get, (_PROMPT, _OUTPUT))
        if not rows:
            raise MeasureError("has no requests")
        requests = [
            TraceRequest(at, _tokens(row, _PROMPT), _tokens(row, _OUTPUT), _blocks(row))
            for row, at in zip(rows, _arrival_seconds(rows), strict=True)
        ]
    return sorted(requests, key=lambda request: request.arrival_seconds)


def scale_rate(requests: Sequence[TraceRequest], factor: float) -> list[TraceRequest]:
    """Return a trace of the same length and bursts, with `factor` times the requests. It is repeatable.

    Below 1 requests are dropped at random. Above it, each gap gains requests at random moments, sized
    like their neighbours: exact copies would arrive together, as no independent users do.
    """
    if len(requests) * factor > MAX_REQUESTS:
        raise MeasureError(f"that would be over the limit of {MAX_REQUESTS} requests. Lower --rate-scale.")
    draw, last = random.Random(0).random, len(requests) - 1
    if factor <= 1:
        return [request for index, request in enumerate(requests) if draw() < factor or index in (0, last)]
    scaled = list(requests)
    for index, request in enumerate(requests):
        start, gap = request.arrival_seconds, _gap_seconds(requests, index)
        first, end = max(0, index - _NEIGHBOURS), min(last, index + _NEIGHBOURS) + 1
        for _ in range(int(factor - 1 + draw())):
            like = requests[first + int(draw() * (end - first))]
            scaled.append(TraceRequest(start + draw() * gap, *like[1:]))
    return sorted(scaled, key=lambda request: request.arrival_seconds)


def _gap_seconds(requests: Sequence[TraceRequest], index: int) -> float:
    return requests[min(index + 1, len(requests) - 1)].arrival_seconds - requests[index].arrival_seconds


def _arrival_seconds(rows: list[Row]) -> list[float]:
    """Return each row's seconds since the earliest. The first row settles how times are read."""
    field = _SECONDS if _SECONDS in rows[0].fields else _TIME
    if _NUMBER.fullmatch(_text(rows[0], field)):
        per_second = 1000 if field == _TIME else 1
        moments = [_number(row, field) / per_second for row in rows]
        if field == _TIME and 1e6 < moments[0] < 4e6:
            raise MeasureError(
                f"{rows[0].place}: {_text(rows[0], field)} looks like Unix seconds, but a number under "
                "timestamp is read as milliseconds. Name the column seconds."
            )
    else:
        dates = [_date(row, field) for row in rows]
        moments = [(date - dates[0]).total_seconds() for date in dates]
    start = min(moments)
    return [moment - start for moment in moments]


def _text(row: Row, field: str) -> str:
    if field not in row.fields:
        names = " or ".join(name for name, meant in _FIELDS.items() if meant == field)
        raise MeasureError(f"{row.place} has no {field}. Give it a value under {names}, or remove the row.")
    return str(row.fields[field]).strip()


def _number(row: Row, field: str) -> float:
    text = _text(row, field)
    if not _NUMBER.fullmatch(text) or not math.isfinite(value := float(text)):
        raise MeasureError(f"{row.place}: {field} is {text[:40]!r}, not a plain number such as 1250 or 0.5.")
    return value


def _date(row: Row, field: str) -> datetime:
    text = _text(row, field)
    try:
        if not re.search(r"[0-9]:[0-9]{2}:[0-9]", text):
            raise ValueError  # A spreadsheet has dropped the seconds, and with them the bursts.
        date = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        raise MeasureError(
            f"{row.place}: {field} is {text[:40]!r}. Write every time like 2023-11-16 18:17:03.98, "
            "with its seconds, or every one as a plain number."
        ) from None
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def _tokens(row: Row, field: str) -> int:
    """Read a count of tokens. 0 is read as 1, the least that an engine computes."""
    text = _text(row, field)
    if _GROUPED.fullmatch(text):
        text = re.sub(r"[^0-9]", "", text)
    is_number = _NUMBER.fullmatch(text) and not _GROUPED_OR_DECIMAL.fullmatch(text)
    if not (is_number and 0 <= (count := float(text)) <= MAX_TOKENS and count.is_integer()):
        raise MeasureError(
            f"{row.place}: {field} is {text[:40]!r}. Write a whole number from 0 to {MAX_TOKENS}, "
            "in digits alone."
        )
    return max(1, int(count))


def _blocks(row: Row) -> tuple[int, ...]:
    ids: Any = row.fields.get(_BLOCKS, ())
    try:
        return tuple(map(int, re.findall(r"[^\s,;\[\]]+", ids) if isinstance(ids, str) else ids))
    except (TypeError, ValueError):
        raise MeasureError(f"{row.place}: {_BLOCKS} is not a list of whole numbers.") from None
