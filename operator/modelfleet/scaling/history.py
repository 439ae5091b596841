"""Keeps a service's recent load, and the highest recommendation made within `scaleDownDelay`."""

from dataclasses import dataclass, field
from typing import NamedTuple

from modelfleet.api.spec import Autoscaling
from modelfleet.api.units import duration_seconds
from modelfleet.scaling.capacity import ReplicaCapacity
from modelfleet.scaling.demand import ScaleDecision, ScaleReason, wanted_replicas
from modelfleet.scaling.load import Round, Sample, last_seconds, sum_up
from modelfleet.scaling.tokens import SUSTAINED_SECONDS, TokenDemand, token_demand

_BLIND_ROUNDS = 5


class _Wish(NamedTuple):
    at_seconds: float
    decision: ScaleDecision


@dataclass(frozen=True)
class LoadHistory:
    rounds: tuple[Round, ...] = ()
    tokens: TokenDemand | None = None
    recommendations: tuple[_Wish, ...] = ()
    """The oldest and highest comes first. One that a later one equals or passes is dropped."""
    started_seconds: float | None = None
    is_complete: bool = False
    """Whether it covers a whole delay. Until then, as after a restart, low load proves nothing."""
    unknown_rounds: int = 0
    signals: tuple[str, ...] | None = None
    """The signals in use. It is None until two rounds have been read, since a rate needs two."""
    pod_requests: dict[str, float | None] = field(default_factory=dict)
    """The requests on each ready pod in the last round, or None for a pod that was silent."""

    def adding(
        self, sample: Sample, current: int, capacity: ReplicaCapacity, policy: Autoscaling
    ) -> "LoadHistory":
        """Return this history with one more sample, and the recommendation that follows from it."""
        now_seconds, delay_seconds = sample.at_seconds, duration_seconds(policy.scale_down_delay)
        rounds = (*self.rounds, sum_up(sample, capacity))
        rounds = rounds[-max(2, len(last_seconds(rounds, SUSTAINED_SECONDS))) :]
        tokens = token_demand(rounds, self.tokens, capacity)
        decision = wanted_replicas(rounds, tokens, current, capacity, policy)
        kept = tuple(
            earlier
            for earlier in self.recommendations
            if earlier.decision.replicas > decision.replicas
            and now_seconds - earlier.at_seconds < delay_seconds
        )
        started = now_seconds if self.started_seconds is None else self.started_seconds
        return LoadHistory(
            rounds=rounds,
            tokens=tokens,
            recommendations=(*kept, _Wish(now_seconds, decision)),
            started_seconds=started,
            is_complete=now_seconds - started >= delay_seconds,
            unknown_rounds=self.unknown_rounds + 1 if decision.reason == ScaleReason.UNKNOWN else 0,
            signals=_signals(rounds, capacity) if len(rounds) > 1 else None,
            pod_requests={name: load.requests if load else None for name, load in sample.pods.items()},
        )

    @property
    def is_blind(self) -> bool:
        """Whether the load has been unknown for long enough to tell the user."""
        return self.unknown_rounds >= _BLIND_ROUNDS

    @property
    def knows_load(self) -> bool:
        return bool(self.rounds and self.rounds[-1].readable)

    @property
    def peak(self) -> ScaleDecision | None:
        return self.recommendations[0].decision if self.recommendations else None

    @property
    def latest(self) -> ScaleDecision | None:
        return self.recommendations[-1].decision if self.recommendations else None


def _signals(rounds: tuple[Round, ...], capacity: ReplicaCapacity) -> tuple[str, ...]:
    """List the signals in any of the rounds, so that one lost scrape changes no status."""
    has_kv = any(each.kv_utilization is not None for each in rounds)
    has_gateway = any(each.gateway for each in rounds)
    in_use = {
        "queue": any(each.has_queue_gauge for each in rounds),
        "kv": has_kv,
        "running": not has_kv and any(each.readable and each.running is not None for each in rounds),
        "tokens": bool(capacity.pace) and (has_gateway or any(each.rates for each in rounds)),
        "gateway": has_gateway,
        "prometheus": any(each.is_from_prometheus and each.readable for each in rounds),
    }
    return tuple(name for name, is_used in in_use.items() if is_used)
