"""Token demand: the replicas that the arriving work needs, which shows before any queue does."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from modelfleet.scaling.capacity import Pace, ReplicaCapacity
from modelfleet.scaling.load import ROUND_SECONDS, Round, arrivals, last_seconds

SUSTAINED_SECONDS = 30
_BATCHES_TRIED = 16
_SLACK = 0.5


@dataclass(frozen=True)
class TokenDemand:
    burst_replicas: float
    """To prefill the last round's prompts before their first tokens are late."""
    sustained_replicas: float
    """To prefill and decode the last half minute's tokens as fast as they came."""
    prompt_tokens_per_second: float
    burst_tokens_per_second: float


def token_demand(
    rounds: Sequence[Round], capacity: ReplicaCapacity, target_kv_utilization: float
) -> TokenDemand | None:
    """None where nothing counts tokens, or the replica's speed is unknown."""
    rounds, pace = last_seconds(rounds, SUSTAINED_SECONDS), capacity.pace
    seconds = rounds[-1].at_seconds - rounds[0].at_seconds
    if not pace or not seconds or not any(each.rates or each.gateway for each in rounds):
        return None

    served = generated = cached = backlog = 0.0
    for before, now in pairwise(rounds):
        elapsed = now.at_seconds - before.at_seconds
        for rates in now.rates:
            served += rates.prefilled * elapsed
            generated += rates.generated * elapsed
            cached += rates.cached * elapsed
        backlog += _queue_growth(before, now)
    requests, estimated_tokens = arrivals(rounds)
    prompt_tokens = min(estimated_tokens / requests, pace.max_model_len) if requests else pace.prompt_tokens
    if cached:
        prompt_tokens *= served / (served + cached)

    before, now = rounds[-2:]
    elapsed = max(now.at_seconds - before.at_seconds, ROUND_SECONDS)
    if any(each.rates for each in rounds):
        # Busy engines serve less than arrives, and the queue takes the rest. Counting it this way
        # leaves out requests that were refused, and takes in those that bypass the gateway.
        arrived = max(0, served + backlog * prompt_tokens)
        # A long prompt is counted at once when it ends, yet it kept only one replica busy.
        burst = elapsed * sum(min(rates.prefilled, pace.prefill_tokens_per_second) for rates in now.rates)
        if not now.is_from_prometheus:
            burst = max(0, burst + _queue_growth(before, now) * prompt_tokens)
        # The backlog has its decoding still to come.
        generated *= min(arrived / served, 1 + abs(backlog)) if served else 1
    else:
        arrived = requests * prompt_tokens
        burst = arrivals((before, now))[0] * min(prompt_tokens, elapsed * pace.prefill_tokens_per_second)

    # Just after a start, a few rounds must not pass for a trend.
    seconds = max(seconds, SUSTAINED_SECONDS)
    request_kv = _request_kv_utilization(rounds) or pace.request_kv_utilization
    most_batch = max(1, target_kv_utilization * min(capacity.max_num_seqs, 1 / request_kv))
    return TokenDemand(
        burst_replicas=burst / pace.prefill_tokens_per_second / (elapsed + pace.ttft_seconds * _SLACK),
        sustained_replicas=min(
            _replicas_at(
                pace, batch, batch * request_kv, prompt_tokens, arrived / seconds, generated / seconds
            )
            for batch in (1 + (most_batch - 1) * n / _BATCHES_TRIED for n in range(_BATCHES_TRIED + 1))
        ),
        prompt_tokens_per_second=arrived / seconds,
        burst_tokens_per_second=burst / elapsed,
    )


def _queue_growth(before: Round, now: Round) -> float:
    """A pod or a gateway that comes into view brings a queue that did not just arrive."""
    is_alike = (before.readable, before.sees_all_requests) == (now.readable, now.sees_all_requests)
    return now.waiting - before.waiting if is_alike else 0


def _request_kv_utilization(rounds: Sequence[Round]) -> float | None:
    running = sum(each.running or 0 for each in rounds if each.kv_utilization)
    return sum(each.kv_utilization or 0 for each in rounds if each.running) / running if running else None


def _replicas_at(
    pace: Pace,
    batch: float,
    kv_utilization: float,
    prompt_tokens: float,
    prompt_rate: float,
    output_rate: float,
) -> float:
    """Replicas that would carry these tokens a second with `batch` streams on each, within the SLO."""
    decode_seconds = max(
        pace.empty_step_seconds + kv_utilization * pace.full_cache_seconds,
        batch / pace.prefill_tokens_per_second,
    )
    # A step that takes in a prompt also moves every stream on, so only its extra time is lost to them.
    chunk_tokens = max(1, prompt_tokens / -(-max(1, prompt_tokens) // pace.step_tokens))
    extra_seconds = max(0, (chunk_tokens + batch) / pace.prefill_tokens_per_second - decode_seconds)
    stalled = prompt_rate / chunk_tokens * extra_seconds
    for_throughput = stalled + output_rate / batch * decode_seconds
    # An SLO that even a lone stream would nearly miss is not brought nearer by more replicas.
    tpot_seconds = max(pace.tpot_seconds, 1.5 * pace.empty_step_seconds)
    if decode_seconds >= tpot_seconds:
        return float("inf") if batch > 1 else for_throughput
    for_latency = stalled / (1 - decode_seconds / tpot_seconds)
    return max(for_throughput, for_latency, prompt_rate / pace.prefill_tokens_per_second)
