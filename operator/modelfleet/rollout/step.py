"""How a service's replicas are shared between the revision that it wants and those that it has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from modelfleet.sizing.shape import PodShape

_SURGE_SHARE = 0.25


@dataclass(frozen=True)
class RevisionPods:
    """One revision's pods."""

    name: str
    shape: PodShape
    requests_per_replica: int
    replicas: int = 0
    ready: int = 0
    scheduled: int = 0
    lacks_room: bool = False
    """Whether a pod waits for GPUs, CPU, memory or quota."""
    is_overdue: bool = False
    """Whether it has waited for so long that no room is on its way."""
    in_place_of: int | None = None
    """The GPUs (on the CPU, the replicas) that the service held when it began to replace in place."""


@dataclass(frozen=True)
class Step:
    replicas: dict[str, int]
    """By revision, the wanted one first. A revision that is left out is retired."""
    in_place_of: int | None = None

    @property
    def is_rolling(self) -> bool:
        return len(self.replicas) > 1


def next_step(
    desired: int, wanted: RevisionPods, older: Sequence[RevisionPods], may_stop_first: bool
) -> Step:
    """An old replica goes only when a new one is ready, unless the new one needs its room."""
    if not older:
        return Step({wanted.name: desired})

    rivals = [fleet for fleet in older if _card(fleet) == _card(wanted)]
    in_place_of = wanted.in_place_of if may_stop_first and rivals else None
    if in_place_of is None and may_stop_first and _needs_room_of(rivals, wanted):
        in_place_of = _held(wanted, *rivals)

    kept = _old_replicas_for(desired - wanted.ready, wanted, older)
    if in_place_of is not None:
        left = max(0, in_place_of - (wanted.ready + 1) * _gpus(wanted)) // max(map(_gpus, rivals))
        kept = min(kept, left + sum(fleet.ready for fleet in older if fleet not in rivals))
    if kept <= 0 and (wanted.ready or not desired):
        return Step({wanted.name: desired})

    surge = math.ceil(desired * _SURGE_SHARE)
    replicas = min(desired, wanted.ready + surge) if kept > 0 else desired
    return Step({wanted.name: replicas} | _shared(max(kept, 0), older), in_place_of)


def trial_step(desired: int, candidate: RevisionPods, baseline: RevisionPods, may_stop_first: bool) -> Step:
    """One new replica to be scored, beside old ones that take all the traffic and are never all stopped."""
    given_up = math.ceil(_gpus(candidate) / _gpus(baseline))
    in_place_of = candidate.in_place_of if may_stop_first else None
    can_spare = may_stop_first and baseline.ready > given_up and _card(candidate) == _card(baseline)
    if in_place_of is None and can_spare and candidate.lacks_room:
        in_place_of = _held(baseline)
    kept = desired
    if in_place_of is not None and candidate.scheduled:
        # It has its room, so the old revision may take any that comes free.
        in_place_of = max(in_place_of, _held(candidate, baseline))
    elif in_place_of is not None:
        kept = min(desired, (in_place_of - _gpus(candidate)) // _gpus(baseline))
    # Room that is short goes to the revision that serves.
    may_run = baseline.ready > 0 or (candidate.replicas > 0 and not baseline.lacks_room)
    return Step({candidate.name: int(may_run), baseline.name: max(kept, 1)}, in_place_of)


def _needs_room_of(rivals: Sequence[RevisionPods], wanted: RevisionPods) -> bool:
    if not wanted.lacks_room or not any(fleet.scheduled for fleet in rivals):
        return False
    # Once one new pod has found room, each retired replica makes room for the next, unless it is smaller
    # or something else has taken that room.
    is_larger = any(_footprint(wanted) > _footprint(fleet) for fleet in rivals)
    return wanted.scheduled == 0 or ((is_larger or wanted.is_overdue) and wanted.scheduled == wanted.ready)


def _old_replicas_for(missing: int, wanted: RevisionPods, older: Sequence[RevisionPods]) -> int:
    """A missing new replica that is larger than an old one, in requests or GPUs, keeps several of them."""
    worth = max(
        wanted.requests_per_replica / max(1, min(fleet.requests_per_replica for fleet in older)),
        _gpus(wanted) / min(map(_gpus, older)),
    )
    return max(missing, min(math.ceil(missing * worth), sum(fleet.replicas for fleet in older)))


def _shared(total: int, fleets: Sequence[RevisionPods]) -> dict[str, int]:
    """Ready pods are kept first; what is left goes to the largest fleet."""
    by_size = sorted(fleets, key=lambda fleet: fleet.replicas, reverse=True)
    shares = {}
    for fleet in by_size:
        shares[fleet.name] = min(fleet.ready, fleet.replicas, total)
        total -= shares[fleet.name]
    shares[by_size[0].name] += total
    return shares


def _card(fleet: RevisionPods) -> str | None:
    return fleet.shape.gpu.name if fleet.shape.gpu else None


def _gpus(fleet: RevisionPods) -> int:
    return fleet.shape.gpu.count if fleet.shape.gpu else 1


def _held(*fleets: RevisionPods) -> int:
    return sum(max(fleet.scheduled, fleet.ready) * _gpus(fleet) for fleet in fleets)


def _footprint(fleet: RevisionPods) -> int:
    return fleet.shape.gpu.count if fleet.shape.gpu else fleet.shape.host_memory_bytes
