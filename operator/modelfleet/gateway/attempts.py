"""Counts each revision's attempts and failures, by which the operator judges a new revision. No I/O.

An attempt is one request sent to one replica. It counts only if it says something about the revision.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

from modelfleet.api.base import Json

# A revision's totals outlive its place in the status, so that the operator can still read the last ones.
_KEEP_SECONDS = 600
# With 501 an engine says that it doesn't serve a route. With 503 it is overloaded or draining.
_DELIBERATE_STATUSES = (501, 503)
_CLIENT_ERROR_TYPES = ("invalid_request_error", "rate_limit_error")


class AttemptOutcome(Enum):
    SUCCEEDED = auto()
    FAILED = auto()
    UNCOUNTED = auto()


def outcome_of_status(status: int) -> AttemptOutcome:
    if status < 300:
        return AttemptOutcome.SUCCEEDED
    if status < 500 or status in _DELIBERATE_STATUSES:
        return AttemptOutcome.UNCOUNTED
    return AttemptOutcome.FAILED


def outcome_of_error_event(error: Json) -> AttemptOutcome:
    """Judge an error inside a stream. It is a failure, unless it stands for a status that is not one.

    An engine that has already sent 200 names that status in `code`, or names its kind in `type`.
    """
    if isinstance(status := error.get("code"), int) and status >= 400:
        return outcome_of_status(status)
    return AttemptOutcome.UNCOUNTED if error.get("type") in _CLIENT_ERROR_TYPES else AttemptOutcome.FAILED


@dataclass(slots=True)
class _AttemptTotals:
    attempts: int = 0
    failures: int = 0
    unlisted_at: float | None = None


class AttemptCounter:
    """Keeps one service's totals for each revision that its status lists, and for ten minutes after."""

    def __init__(self) -> None:
        self._totals: dict[str, _AttemptTotals] = {}

    def set_listed(self, revisions: Collection[str], now: float) -> None:
        for name in revisions:
            self._totals.setdefault(name, _AttemptTotals()).unlisted_at = None
        for name, totals in self._totals.items():
            if name not in revisions and totals.unlisted_at is None:
                totals.unlisted_at = now
        self._drop_expired(now)

    def add(self, revision: str | None, *, has_failed: bool) -> None:
        """Count one attempt. It is left out if its replica's revision is unknown."""
        if revision and (totals := self._totals.get(revision)):
            totals.attempts += 1
            totals.failures += has_failed

    def to_json(self, now: float) -> Json:
        self._drop_expired(now)
        return {
            name: {"attemptsTotal": totals.attempts, "failuresTotal": totals.failures}
            for name, totals in self._totals.items()
        }

    def _drop_expired(self, now: float) -> None:
        for name, totals in list(self._totals.items()):
            if totals.unlisted_at is not None and now - totals.unlisted_at > _KEEP_SECONDS:
                del self._totals[name]
