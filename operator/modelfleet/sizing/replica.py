"""One replica: how its memory is spent, the engine's limits, and the load that it carries."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from modelfleet.api.units import GIB, MIB
from modelfleet.hardware.cards import Speed
from modelfleet.sizing.demand import CONTEXT_STEP_TOKENS, Demand, read_demand, wanted_context
from modelfleet.sizing.memory import KvLayout, round_up
from modelfleet.sizing.profiles import EngineProfile, ModelSetup
from modelfleet.sizing.roofline import Roofline

_GPU_MARGIN_BYTES = GIB
_GPU_SEQS = (256, 1024)
_CPU_MOST_SEQS = 32
_GPU_STEP_TOKENS = (2048, 8192)
_CPU_STEP_TOKENS = (256, 512)
_SEQS_FOR_UNKNOWN_LENGTHS = 16
_CPU_IDLE_REQUESTS = 8
_CPU_POOL_SLACK = 1.25
_TYPICAL_BATCH = 32
_CPU_LEAST_INPUTS = 4
_UNBOUNDED = 1 << 20
# Requests come at random, so replicas that only just keep up have a queue without end.
_BUSY_SHARE = 0.9


@dataclass(frozen=True)
class ReplicaFit:
    on: ModelSetup
    profile: EngineProfile
    demand: Demand
    speed: Speed | None
    weights_bytes: int
    cache: KvLayout
    budget_bytes: int
    """What the engine may take of each GPU, or of the host."""
    context: int
    seqs: int
    step_tokens: int
    index_bytes: int = 0
    """The part of the overhead that keeps track of the cache's pages."""

    @cached_property
    def overhead_bytes(self) -> int:
        limits = self.on, self.seqs, self.step_tokens
        scratch = 0 if self.generates else self.profile.scratch_bytes(*limits)
        return self.profile.overhead_bytes(*limits) + scratch + self.index_bytes

    @property
    def generates(self) -> bool:
        return self.on.model.task == "generate"

    @property
    def pool_bytes(self) -> int:
        """Negative when the weights and overhead alone don't fit."""
        return self.budget_bytes - self.weights_bytes - self.overhead_bytes

    @property
    def safe_pool_bytes(self) -> int:
        """The part to count on. A GPU's overhead is an estimate; the CPU's pool is set exactly."""
        pool = max(self.pool_bytes, 0)
        return max(pool - _GPU_MARGIN_BYTES, pool // 2) if self.on.gpus else pool

    @property
    def context_bytes(self) -> int:
        """An engine won't start without room for one request of the full context, or for all its slots."""
        one = self.cache.sequence_bytes(self.context, self.profile.tokens_in_flight(self.step_tokens))
        return one if self.profile.paged else one * self.seqs

    @property
    def short_bytes(self) -> int:
        return max(0, self.context_bytes - self.pool_bytes)

    @property
    def request_bytes(self) -> int:
        return self.cache.sequence_bytes(self.demand.tokens if self.profile.paged else self.context)

    @property
    def held_by_memory(self) -> int:
        return self.safe_pool_bytes // self.request_bytes if self.generates else _UNBOUNDED

    @cached_property
    def roofline(self) -> Roofline | None:
        tokens = self.demand.prompt_tokens, self.demand.output_tokens
        sizes = self.on.gpus, self.weights_bytes, self.cache
        speed = self.speed and self.profile.speed(self.speed, self.on.gpus)
        return Roofline(self.on.model, speed, *sizes, *tokens) if speed else None

    def _latencies(self) -> list[tuple[str, float, Callable[[int], float]]]:
        if not (roofline := self.roofline):
            return []
        both = (
            ("ttft", self.demand.ttft_seconds, roofline.first_token_seconds),
            ("tpot", self.demand.tpot_seconds, roofline.token_seconds),
        )
        return [(name, target, seconds) for name, target, seconds in both if target is not None]

    @property
    def missed_slos(self) -> dict[str, float]:
        """Each SLO that even a lone request misses, with the seconds that it takes."""
        return {name: seconds(1) for name, target, seconds in self._latencies() if seconds(1) > target}

    def held_by_slo(self, most: int) -> int:
        """An SLO that is out of reach caps nothing: more replicas would not bring it nearer."""
        reachable = [(target, seconds) for _, target, seconds in self._latencies() if seconds(1) <= target]
        return largest(most, lambda count: all(seconds(count) <= target for target, seconds in reachable))

    @cached_property
    def holds(self) -> int:
        return self.held_by_slo(max(1, min(self.seqs, self.held_by_memory)))

    @property
    def limited_by(self) -> str:
        if self.held_by_slo(self.holds + 1) <= self.holds:
            return "slo"
        # A planned limit may stop one short, as a sequence more takes overhead from the pool.
        roomier = replace(self, seqs=max(self.seqs, self.holds + 1))
        return "memory" if roomier.held_by_memory <= self.holds else "maxNumSeqs"

    @property
    def response_seconds(self) -> float:
        if self.demand.response_seconds:
            return self.demand.response_seconds
        if self.roofline:
            batch = _TYPICAL_BATCH if self.on.gpus else _CPU_IDLE_REQUESTS
            return self.roofline.response_seconds(min(self.holds, batch))
        return 1 + self.demand.output_tokens / 25  # About the pace of reading aloud, on an unknown card.

    def concurrency(self, share_of_peak: float = 1) -> int:
        demand = self.demand
        peak = demand.qps * demand.peak_factor * self.response_seconds if demand.qps else demand.concurrency
        return _whole((peak or self.holds) * share_of_peak)

    def replicas_to_hold(self, share_of_peak: float = 1) -> int:
        return _whole(self.concurrency(share_of_peak) / self.holds)

    def replicas(self, share_of_peak: float = 1) -> int:
        """Enough to hold the requests and, given their rate, to prefill and decode as fast as they come."""
        replicas = self.replicas_to_hold(share_of_peak)
        if self.demand.qps and self.roofline:
            rate = self.demand.qps * self.demand.peak_factor * share_of_peak
            replicas = max(
                replicas, _whole(rate / _BUSY_SHARE / self.roofline.requests_per_second(self.holds))
            )
        return replicas


def _whole(count: float) -> int:
    return max(1, math.ceil(round(count, 6)))  # 0.1 x 3 x 10 is 3 requests, not 4.


def largest(most: int, holds: Callable[[int], bool]) -> int:
    """The last count from 1 to `most` that holds, or 0. It must hold for all before it."""
    return bisect_left(range(1, most + 1), True, key=lambda count: not holds(count))


def fit_replica(on: ModelSetup, profile: EngineProfile, speed: Speed | None, budget_bytes: int) -> ReplicaFit:
    """Plans each limit that the spec leaves out. The result may still be short of memory."""
    engine = on.spec.engine
    context = wanted_context(on.spec, on.model, profile)
    demand = read_demand(on.spec, on.model).within(context)
    weights, cache = profile.weights_bytes(on), profile.cache(on)
    seqs, index = engine.max_num_seqs or 1, profile.index_bytes(on, max(0, budget_bytes - weights))
    replica = ReplicaFit(on, profile, demand, speed, weights, cache, budget_bytes, context, seqs, 1, index)
    shortest = engine.max_model_len or min(context, max(demand.least_tokens, CONTEXT_STEP_TOKENS))

    if not replica.generates:
        return _without_cache(replica, shortest)
    step = engine.max_num_batched_tokens or _step_tokens(replica, shortest)
    planned = _with_limits(replica, step, shortest)
    if on.gpus and not engine.max_num_batched_tokens and step > _GPU_STEP_TOKENS[0]:
        # A long step's activations come out of the cache, and are not worth a replica more.
        leaner = _with_limits(replica, _GPU_STEP_TOKENS[0], shortest)
        if not leaner.short_bytes and leaner.replicas() < planned.replicas():
            return leaner
    return planned


def _without_cache(replica: ReplicaFit, shortest: int) -> ReplicaFit:
    """A step takes whole inputs, and a replica runs as many as fill one, so that the rest show as a queue."""
    on, engine = replica.on, replica.on.spec.engine
    usual_step, least_seqs = (
        (_GPU_STEP_TOKENS[1], _TYPICAL_BATCH) if on.gpus else (_CPU_STEP_TOKENS[1], _CPU_LEAST_INPUTS)
    )
    most_seqs = replica.profile.most_seqs(on.model) or _GPU_SEQS[0]
    for context, step in ((replica.context, usual_step), (replica.context, 0), (shortest, 0)):
        step = engine.max_num_batched_tokens or max(step, context, engine.max_num_seqs or 0)
        demand = replica.demand.within(context)
        seqs = min(max(least_seqs, step // demand.prompt_tokens), most_seqs, step)
        planned = replace(replica, context=context, demand=demand, step_tokens=step)
        planned = replace(planned, seqs=engine.max_num_seqs or _fitting_inputs(planned, seqs))
        if not planned.short_bytes:
            break
    return planned


def _fitting_inputs(replica: ReplicaFit, most: int) -> int:
    return replica.held_by_slo(largest(most, lambda seqs: not replace(replica, seqs=seqs).short_bytes)) or 1


def _with_limits(replica: ReplicaFit, step: int, shortest: int) -> ReplicaFit:
    on, engine, context, demand = replica.on, replica.on.spec.engine, replica.context, replica.demand
    replica = replace(replica, step_tokens=step)
    if not engine.max_model_len:
        steps = largest(context // 16, lambda count: _has_room(replace(replica, context=16 * count)))
        context = context if _has_room(replica) else max(shortest, _rounded_context(16 * steps))
        replica = replace(replica, context=context, demand=demand.within(context))
    if not engine.max_num_seqs:
        replica = replace(replica, seqs=_seqs(replica))
    if not engine.max_num_batched_tokens:
        replica = replace(replica, step_tokens=max(step, replica.seqs * _tokens_a_step(on)))
    return replica


def _has_room(replica: ReplicaFit) -> bool:
    return replica.context_bytes <= replica.safe_pool_bytes


def _rounded_context(tokens: int) -> int:
    return tokens - tokens % CONTEXT_STEP_TOKENS


def _tokens_a_step(on: ModelSetup) -> int:
    speculative = on.spec.engine.speculative
    return 1 + (speculative.tokens if speculative else 0)


def _step_tokens(replica: ReplicaFit, shortest_context: int) -> int:
    """A mean prompt in one step, unless that would stall others' tokens or crowd out the cache."""
    on, demand, roofline = replica.on, replica.demand, replica.roofline
    usual, most = _GPU_STEP_TOKENS if on.gpus else _CPU_STEP_TOKENS
    # An image's tokens can't always be split over steps.
    least = usual if on.model.parameters.encoder else usual // 4
    step = min(most, max(usual, 1 << (demand.prompt_tokens - 1).bit_length()))
    while step > least:
        stalls = roofline and demand.tpot_seconds and roofline.step_seconds(1, step) > 2 * demand.tpot_seconds
        if not stalls and _has_room(replace(replica, step_tokens=step, context=shortest_context)):
            break
        step //= 2
    return max(step, replica.seqs * _tokens_a_step(on))


def _gpu_most_seqs(demand: Demand) -> int:
    """The sampler's memory grows with the limit, so it passes the usual one only for a peak that does."""
    usual, most = _GPU_SEQS
    peak = demand.concurrency or (demand.qps or 0) * demand.peak_factor * (demand.response_seconds or 0)
    return min(most, round_up(_whole(peak), usual))


def _seqs(replica: ReplicaFit) -> int:
    """As many as memory and the SLO allow, so that a burst uses the cache that is paid for."""
    on = replica.on
    most = _gpu_most_seqs(replica.demand) if on.gpus else _CPU_MOST_SEQS
    most = min(most, replica.profile.most_seqs(on.model) or most)
    most = replica.held_by_slo(max(1, min(most, replica.step_tokens // _tokens_a_step(on))))
    # Requests of unknown length may well be short, and a paged engine copes if they are not.
    guessing = not replica.demand.tokens_given and replica.profile.paged and not replica.cache.state_bytes
    unasked = _SEQS_FOR_UNKNOWN_LENGTHS if guessing else 0

    def fits(seqs: int) -> bool:
        trial = replace(replica, seqs=seqs)
        return not trial.short_bytes and (seqs <= unasked or seqs <= trial.held_by_memory)

    return max(1, largest(most, fits))


def fit_cpu_replica(on: ModelSetup, profile: EngineProfile, speed: Speed) -> ReplicaFit:
    """With no memory given: the least that carries the load on the fewest replicas."""
    roomy = fit_replica(on, profile, speed, 1 << 60)
    requests = min(roomy.holds, _CPU_IDLE_REQUESTS)
    if roomy.demand.volume_given:
        counts = range(1, roomy.holds + 1)
        requests = next(n for n in counts if replace(roomy, seqs=n).replicas() <= roomy.replicas())
    if not (profile.paged and roomy.generates):
        # Slots are taken whole, so there is no slack to share. A second keeps one stream from blocking all.
        seqs = on.spec.engine.max_num_seqs or (
            max(requests, min(2, roomy.seqs)) if roomy.generates else roomy.seqs
        )
        sized = replace(roomy, seqs=seqs)
        taken = sized.weights_bytes + sized.overhead_bytes + sized.context_bytes
        return replace(sized, budget_bytes=round_up(taken, MIB))
    pool = max(roomy.context_bytes, int(requests * roomy.request_bytes * _CPU_POOL_SLACK))
    # The overhead is that of the most sequences, or longer requests, being fewer, could need less memory.
    sized = replace(roomy, index_bytes=profile.index_bytes(on, pool + MIB))
    sized = replace(sized, budget_bytes=round_up(sized.weights_bytes + sized.overhead_bytes + pool, MIB))
    return replace(sized, seqs=on.spec.engine.max_num_seqs or _seqs(sized))
