"""Decides whether a revision that has begun to serve has failed its probation."""

from modelfleet.scaling.load import RequestCounts

PROBATION_SECONDS = 600
MOST_RESTARTS = 3
"""This many restarts undo a revision, whether or not it has been ready."""

_FEWEST_REQUESTS = 20
_MOST_FAILED_SHARE = 1 / 5


def fails_too_often(requests: RequestCounts) -> bool:
    return (
        requests.attempts >= _FEWEST_REQUESTS and requests.failures / requests.attempts > _MOST_FAILED_SHARE
    )
