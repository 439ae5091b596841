"""What the load has asked for lately. Replicas follow the highest wish that is still fresh."""

from dataclasses import dataclass
from typing import NamedTuple

from modelfleet.scaling.demand import ScaleDecision, ScaleReason

_BLIND_ROUNDS = 5


class _Wish(NamedTuple):
    at_seconds: float
    decision: ScaleDecision


@dataclass(frozen=True)
class History:
    wishes: tuple[_Wish, ...] = ()
    """Oldest and highest first. One that a later wish equals or passes can never matter again."""
    started_seconds: float | None = None
    is_complete: bool = False
    """Whether it covers a whole delay. Until then, as after a restart, low load proves nothing."""
    unknown_rounds: int = 0

    def adding(self, decision: ScaleDecision, now_seconds: float, delay_seconds: float) -> "History":
        kept = tuple(
            wish
            for wish in self.wishes
            if wish.decision.replicas > decision.replicas and now_seconds - wish.at_seconds < delay_seconds
        )
        started = now_seconds if self.started_seconds is None else self.started_seconds
        return History(
            wishes=(*kept, _Wish(now_seconds, decision)),
            started_seconds=started,
            is_complete=now_seconds - started >= delay_seconds,
            unknown_rounds=self.unknown_rounds + 1 if decision.reason == ScaleReason.UNKNOWN else 0,
        )

    @property
    def is_blind(self) -> bool:
        """Whether the load has been unknown for long enough to tell the user."""
        return self.unknown_rounds >= _BLIND_ROUNDS

    @property
    def peak(self) -> ScaleDecision | None:
        return self.wishes[0].decision if self.wishes else None

    @property
    def latest(self) -> ScaleDecision | None:
        return self.wishes[-1].decision if self.wishes else None
