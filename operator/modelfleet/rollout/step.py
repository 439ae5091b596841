"""How a service's replicas are shared between the revision that it wants and those that it has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from modelfleet.sizing.shape import PodShape

_SURGE_SHARE = 0.25


@dataclass(frozen=True)
class Fleet:
    """One revision's pods."""

    name: str
    shape: PodShape
    requests_per_replica: int
    replicas: int = 0
    ready: int = 0
    scheduled: int = 0
    lacks_room: bool = False
    """Whether a pod waits for GPUs, CPU, memory or quota."""
    in_place_of: int | None = None
    """The replicas that the cluster had room for when this revision began to replace in place."""


@dataclass(frozen=True)
class Step:
    replicas: dict[str, int]
    """By revision, the wanted one first. A revision that is left out is retired."""
    in_place_of: int | None = None

    @property
    def is_rolling(self) -> bool:
        return len(self.replicas) > 1


def next_step(desired: int, wanted: Fleet, older: Sequence[Fleet], may_stop_first: bool) -> Step:
    """An old replica goes only when a new one is ready, unless the new one needs its room."""
    if not older:
        return Step({wanted.name: desired})

    rivals = [fleet for fleet in older if _card(fleet) == _card(wanted)]
    in_place_of = wanted.in_place_of if may_stop_first and rivals else None
    if in_place_of is None and may_stop_first and _needs_room_of(rivals, wanted):
        in_place_of = wanted.ready + sum(fleet.scheduled for fleet in older)

    if in_place_of is None:
        kept = _old_replicas_for(desired - wanted.ready, wanted, older)
    else:
        given_up = math.ceil(_gpus(wanted) / min(_gpus(fleet) for fleet in rivals))
        kept = min(desired, in_place_of) - wanted.ready - given_up
    if kept <= 0 and (wanted.ready or not desired):
        return Step({wanted.name: desired})

    surge = math.ceil(desired * _SURGE_SHARE)
    replicas = min(desired, wanted.ready + surge) if kept > 0 else desired
    return Step({wanted.name: replicas} | _shared(max(kept, 0), older), in_place_of)


def trial_step(desired: int, candidate: Fleet, baseline: Fleet, may_stop_first: bool) -> Step:
    """One new replica to be scored, beside old ones that take all the traffic and are never all stopped."""
    given_up = math.ceil(_gpus(candidate) / _gpus(baseline))
    in_place_of = candidate.in_place_of if may_stop_first else None
    can_spare = may_stop_first and baseline.ready > given_up and _card(candidate) == _card(baseline)
    if in_place_of is None and can_spare and candidate.lacks_room:
        in_place_of = baseline.scheduled
    kept = desired if in_place_of is None else min(desired, in_place_of - given_up)
    # Room that is short goes to the revision that serves.
    may_run = baseline.ready > 0 or (candidate.replicas > 0 and not baseline.lacks_room)
    return Step({candidate.name: int(may_run), baseline.name: max(kept, 1)}, in_place_of)


def _needs_room_of(rivals: Sequence[Fleet], wanted: Fleet) -> bool:
    if not wanted.lacks_room or not any(fleet.scheduled for fleet in rivals):
        return False
    # Once one new pod has found room, each retired replica makes room for the next, unless it is smaller.
    is_larger = any(_footprint(wanted) > _footprint(fleet) for fleet in rivals)
    return wanted.scheduled == 0 or (is_larger and wanted.scheduled == wanted.ready)


def _old_replicas_for(missing: int, wanted: Fleet, older: Sequence[Fleet]) -> int:
    """A missing new replica that would hold more requests than an old one keeps several of them."""
    worth = wanted.requests_per_replica / max(1, min(fleet.requests_per_replica for fleet in older))
    return max(missing, min(math.ceil(missing * worth), sum(fleet.replicas for fleet in older)))


def _shared(total: int, fleets: Sequence[Fleet]) -> dict[str, int]:
    """Ready pods are kept first; what is left goes to the largest fleet."""
    by_size = sorted(fleets, key=lambda fleet: fleet.replicas, reverse=True)
    shares = {}
    for fleet in by_size:
        shares[fleet.name] = min(fleet.ready, fleet.replicas, total)
        total -= shares[fleet.name]
    shares[by_size[0].name] += total
    return shares


def _card(fleet: Fleet) -> str | None:
    return fleet.shape.gpu.name if fleet.shape.gpu else None


def _gpus(fleet: Fleet) -> int:
    return fleet.shape.gpu.count if fleet.shape.gpu else 1


def _footprint(fleet: Fleet) -> int:
    return fleet.shape.gpu.count if fleet.shape.gpu else fleet.shape.host_memory_bytes
