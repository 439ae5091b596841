"""Works out the replicas that the arriving tokens need, which shows before any queue forms."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import pairwise

from modelfleet.scaling.capacity import Pace, ReplicaCapacity
from modelfleet.scaling.load import ROUND_SECONDS, Round, TokenRates, arrivals, last_seconds

SUSTAINED_SECONDS = 30
_SURGE_SECONDS = 10
_LATELY_SECONDS = 120
_USUAL_SECONDS = 600
_CHANCE_DEVIATIONS = 3
_BASELINE_SECONDS = 40
_SWING_DEVIATIONS = 2
# A false alarm keeps its replicas for a whole delay, and there is a chance of one every round.
_STEP_DEVIATIONS = 4.5
# Heavy traffic swings by far more than chance, as its users are not independent.
_STEP_FACTOR = 2
_BATCHES_TRIED = 16
_SLACK = 0.5


@dataclass(frozen=True)
class Trend:
    """Moving means of the prompt tokens a second. At first both are the mean of all that was seen."""

    lately: float = 0
    usual: float = 0
    seen_seconds: float = 0

    def adding(self, rate: float, seconds: float) -> "Trend":
        seen = self.seen_seconds + seconds
        lately, usual = (
            mean + (rate - mean) * min(1, seconds / (min(seen, span) or 1))
            for mean, span in ((self.lately, _LATELY_SECONDS), (self.usual, _USUAL_SECONDS))
        )
        return Trend(lately, usual, seen)

    @property
    def growth(self) -> float:
        """The share of the load that is new in the last few minutes."""
        return max(0, 1 - self.usual / self.lately) if self.lately else 0


@dataclass(frozen=True)
class Baseline:
    """Moving means over about a minute: the replicas needed, and the traffic that needed them."""

    replicas: float = 0
    prompt_tokens_per_second: float = 0
    requests_per_second: float = 0

    def towards(self, now: "Baseline", share: float) -> "Baseline":
        pairs = zip(astuple(self), astuple(now), strict=True)
        return Baseline(*(mean + (figure - mean) * share for mean, figure in pairs))

    def after_step(self, span: Sequence[Round], prompt_tokens_per_second: float) -> float:
        """Return the replicas for the span's traffic if far more requests came than chance allows, or 0."""
        came = arrivals(span)[0]
        expected = self.requests_per_second * (span[-1].at_seconds - span[0].at_seconds)
        is_step = came > max(_STEP_FACTOR * expected, expected + _STEP_DEVIATIONS * (math.sqrt(expected) + 1))
        # Under a request a span, there is too little traffic to scale up from.
        if not is_step or expected < 1 or self.prompt_tokens_per_second < 1:
            return 0
        # Both must have risen: neither a few huge prompts nor many refused requests are a step.
        return self.replicas * min(came / expected, prompt_tokens_per_second / self.prompt_tokens_per_second)


@dataclass(frozen=True)
class TokenDemand:
    sustained_replicas: float
    """The replicas that would prefill and decode the last minute's tokens as fast as they came."""
    step_replicas: float
    """The same for the last few seconds, whose decoding is still to come. It is 0 unless the load jumped."""
    burst_replicas: float
    """The replicas that would prefill the last round's prompts before their first tokens are late."""
    surge_share: float
    """The share of the last few seconds' prompts that neither the usual rate nor chance explains."""
    prompt_tokens_per_second: float
    """The higher of the sustained rate and the burst's."""
    trend: Trend
    baseline: Baseline


def token_demand(
    rounds: Sequence[Round], earlier: TokenDemand | None, capacity: ReplicaCapacity
) -> TokenDemand | None:
    """Return the token demand now, given the last round's in `earlier`.

    It is None where nothing counts tokens, or where the replica's speed is unknown.
    """
    pace, seconds = capacity.pace, rounds[-1].at_seconds - rounds[0].at_seconds
    if not pace or not seconds or not any(each.rates or each.gateway for each in rounds):
        return None
    served, speed = _served(rounds), pace.prefill_tokens_per_second
    prompt_tokens = _uncached_prompt_tokens(rounds, served, pace)

    def prompt_rate(span: Sequence[Round]) -> float:
        elapsed = max(span[-1].at_seconds - span[0].at_seconds, ROUND_SECONDS)
        if not any(each.rates for each in rounds):
            return arrivals(span)[0] * min(prompt_tokens / elapsed, speed)
        # Busy engines serve less than arrives, and the queue takes the rest. Counting it this way
        # leaves out requests that were refused, and takes in those that bypass the gateway.
        return max(0, _served(span).prefilled + _queue_growth(span) * prompt_tokens) / elapsed

    sustained, latest = prompt_rate(rounds), last_seconds(rounds, _SURGE_SECONDS)
    if rounds[-1].is_from_prometheus:
        burst = recent = sustained
    else:
        # A long prompt is counted at once when it ends, yet it kept only one replica busy.
        lumps = sum(max(0, rates.prefilled - speed) for rates in rounds[-1].rates)
        burst = max(0, prompt_rate(rounds[-2:]) - lumps)
        recent = prompt_rate(latest)

    round_seconds = rounds[-1].at_seconds - rounds[-2].at_seconds
    trend = (earlier.trend if earlier else Trend()).adding(recent, round_seconds)

    # A backlog has its decoding still to come, and one that is clearing has more than its share.
    arrived_share = sustained * seconds / served.prefilled if served.prefilled else 1
    output_rate = served.generated / seconds * min(arrived_share, 1 + abs(_queue_growth(rounds)))
    request_kv = _request_kv_utilization(rounds) or pace.request_kv_utilization
    most_batch = max(1, min(capacity.max_num_seqs, 1 / request_kv))
    batches = (1 + (most_batch - 1) * n / _BATCHES_TRIED for n in range(_BATCHES_TRIED + 1))
    replicas = min(
        _replicas_at(pace, b, b * request_kv, prompt_tokens, sustained, output_rate) for b in batches
    )
    before = earlier.baseline if earlier else Baseline()
    share = min(1, round_seconds / (min(trend.seen_seconds, _BASELINE_SECONDS) or 1))
    baseline = before.towards(Baseline(replicas, sustained, arrivals(rounds)[0] / seconds), share)
    # The highest recommendation is kept for minutes, so the swings of a half minute count only beyond chance.
    requests = max(1, sustained * seconds / max(1, prompt_tokens))
    beyond_chance = replicas * (1 - _SWING_DEVIATIONS / math.sqrt(requests))
    # Just after a start, a few rounds must not pass for a trend.
    known_share = min(1, trend.seen_seconds / SUSTAINED_SECONDS)
    surge = recent - trend.usual - _by_chance(trend.usual, prompt_tokens)
    return TokenDemand(
        sustained_replicas=max(baseline.replicas, beyond_chance) * known_share,
        step_replicas=before.after_step(latest, recent) if known_share == 1 else 0,
        burst_replicas=burst / speed * ROUND_SECONDS / (ROUND_SECONDS + pace.ttft_seconds * _SLACK),
        surge_share=surge / recent if surge > 0 and known_share == 1 else 0,
        prompt_tokens_per_second=max(sustained, burst),
        trend=trend,
        baseline=baseline,
    )


def _served(rounds: Sequence[Round]) -> TokenRates:
    """Total the tokens that were served from the first round to the last."""
    prefilled = generated = cached = 0.0
    for before, now in pairwise(rounds):
        elapsed = now.at_seconds - before.at_seconds
        for rates in now.rates:
            prefilled += rates.prefilled * elapsed
            generated += rates.generated * elapsed
            cached += rates.cached * elapsed
    return TokenRates(prefilled, generated, cached)


def _queue_growth(rounds: Sequence[Round]) -> float:
    """Return how much the queue grew, without the queue of a pod or gateway that just came into view."""
    return sum(
        now.waiting - before.waiting
        for before, now in pairwise(rounds)
        if (before.ready - before.readable, before.sees_all_requests)
        == (now.ready - now.readable, now.sees_all_requests)
    )


def _uncached_prompt_tokens(rounds: Sequence[Round], served: TokenRates, pace: Pace) -> float:
    """Return the prompt tokens of the mean request that the prefix cache does not hold."""
    requests, estimated_tokens = arrivals(rounds)
    tokens = min(estimated_tokens / requests, pace.max_model_len) if requests else pace.prompt_tokens
    return tokens * served.prefilled / (served.prefilled + served.cached) if served.cached else tokens


def _by_chance(usual_tokens_per_second: float, prompt_tokens: float) -> float:
    """Return how far independent arrivals, of exponential sizes, may lift the rate of a few seconds."""
    lump = 2 * prompt_tokens / _SURGE_SECONDS
    return _CHANCE_DEVIATIONS * math.sqrt(usual_tokens_per_second * lump) + lump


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
    """Return the replicas that carry these token rates within the SLO, with `batch` streams on each."""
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
