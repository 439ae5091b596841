"""Runs a simulated gateway, replicas and an autoscaler through a trace."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from modelfleet.gateway.routing import UNCACHED_TOKENS_AS_ONE_REQUEST
from modelfleet.measure.simulate.engine import SimulatedEngine, SimulatedRequest
from modelfleet.scaling.load import ROUND_SECONDS, GatewayLoad, PodLoad, Sample, TokenRates

Policy = Callable[[Sample, int], int]
"""Returns the replicas wanted, given a round's load and the present count, including starting ones."""


@dataclass(frozen=True)
class Setting:
    new_engine: Callable[[], SimulatedEngine]
    max_num_seqs: int
    first_replicas: int
    cold_start_seconds: float
    queue_size: int
    queue_timeout_seconds: float
    wake_timeout_seconds: float


@dataclass
class GpuUsage:
    seconds: float = 0
    replica_seconds: float = 0
    """The replicas' total time, each from when it is asked for until it has drained."""
    changes: list[tuple[float, int]] = field(default_factory=list)
    """Each time that the wanted count changed, and to what. The first is at 0."""


@dataclass(eq=False, slots=True)
class _Replica:
    name: str
    engine: SimulatedEngine
    is_draining: bool = False
    prompt_tokens: int = 0
    """This and `generated_tokens` are the engine's counters at the last round."""
    generated_tokens: int = 0


class Simulation:
    def __init__(self, setting: Setting, policy: Policy) -> None:
        self._setting, self._policy = setting, policy
        self._replicas: list[_Replica] = []
        self._due: list[float] = []
        """When each of the replicas ends its step."""
        self._ready: list[_Replica] = []
        self._routing_loads: list[float] = []
        """Each replica's load as the gateway weighs it, or infinity if it takes no request."""
        self._starting: deque[float] = deque()
        self._held: deque[SimulatedRequest] = deque()
        self._live_since = -math.inf
        self._requests_total = self._prompt_tokens_total = self._started = 0
        self._usage = GpuUsage(changes=[(0, setting.first_replicas)])
        for _ in range(setting.first_replicas):
            self._start_replica()

    def run(self, jobs: Sequence[SimulatedRequest]) -> GpuUsage:
        """Run the jobs, which must be in order of arrival, and fill in their times."""
        now, next_round, index, due = 0.0, float(ROUND_SECONDS), 0, self._due
        while index < len(jobs) or self._held or min(due, default=math.inf) < math.inf:
            step_end = min(due, default=math.inf)
            arrival = jobs[index].arrival_seconds if index < len(jobs) else math.inf
            ready_at = self._starting[0] if self._starting else math.inf
            now = min(step_end, arrival, ready_at, next_round)
            if now == step_end:
                self._end_step(due.index(now), now)
            elif now == arrival:
                self._arrive(jobs[index], now)
                index += 1
            elif now == ready_at:
                self._starting.popleft()
                self._live_since = self._live_since if self._ready else now
                self._start_replica()
                self._dispatch(now)
            else:
                self._round(now)
                next_round += ROUND_SECONDS
        self._charge(now)
        return self._usage

    def _arrive(self, job: SimulatedRequest, now: float) -> None:
        self._requests_total += 1
        self._prompt_tokens_total += job.prompt_tokens
        if len(self._held) < self._setting.queue_size:
            self._held.append(job)
            self._dispatch(now)

    def _dispatch(self, now: float) -> None:
        loads = self._routing_loads
        while self._held and (least := min(loads, default=math.inf)) < math.inf:
            index = loads.index(least)
            engine = self._replicas[index].engine
            if (sooner := engine.add(self._held.popleft(), now)) is not None:
                self._due[index] = sooner
            elif self._due[index] == math.inf:
                self._due[index] = engine.begin(now)
            self._weigh(index)

    def _weigh(self, index: int) -> None:
        replica = self._replicas[index]
        engine = replica.engine
        is_full = replica.is_draining or engine.in_flight >= self._setting.max_num_seqs
        self._routing_loads[index] = (
            math.inf
            if is_full
            else engine.in_flight + engine.unanswered_tokens / UNCACHED_TOKENS_AS_ONE_REQUEST
        )

    def _end_step(self, index: int, now: float) -> None:
        replica = self._replicas[index]
        replica.engine.finish(now)
        self._due[index] = replica.engine.begin(now)
        self._weigh(index)
        if replica.is_draining:
            self._remove_if_drained(index, now)
        elif self._held:
            self._dispatch(now)

    def _start_replica(self) -> None:
        self._started += 1
        replica = _Replica(str(self._started), self._setting.new_engine())
        self._replicas.append(replica)
        self._ready.append(replica)
        self._due.append(math.inf)
        self._routing_loads.append(0)

    def _remove_if_drained(self, index: int, now: float) -> None:
        if not self._replicas[index].engine.in_flight:
            self._charge(now)
            del self._replicas[index], self._due[index], self._routing_loads[index]

    def _charge(self, now: float) -> None:
        usage = self._usage
        usage.replica_seconds += (len(self._replicas) + len(self._starting)) * (now - usage.seconds)
        usage.seconds = now

    def _round(self, now: float) -> None:
        self._refuse_overdue(now)
        current = len(self._ready) + len(self._starting)
        in_flight = sum(replica.engine.in_flight for replica in self._replicas)
        gateway = GatewayLoad(len(self._held), in_flight, self._requests_total, self._prompt_tokens_total)
        wanted = self._policy(Sample(now, {r.name: _read(r, now) for r in self._ready}, gateway), current)
        if wanted == current:
            return
        self._charge(now)
        self._usage.changes.append((now, wanted))
        self._starting += [now + self._setting.cold_start_seconds] * (wanted - current)
        for _ in range(current - wanted):
            if self._starting:
                self._starting.pop()
                continue
            replica = min(self._ready, key=lambda each: each.engine.in_flight)
            replica.is_draining = True
            self._ready.remove(replica)
            self._weigh(index := self._replicas.index(replica))
            self._remove_if_drained(index, now)

    def _refuse_overdue(self, now: float) -> None:
        setting = self._setting
        if not self._ready:
            oldest = now - setting.wake_timeout_seconds
        elif (oldest := now - setting.queue_timeout_seconds) < self._live_since:
            return  # The wait for a first replica does not count against the wait for room.
        while self._held and self._held[0].arrival_seconds < oldest:
            self._held.popleft()


def _read(replica: _Replica, now: float) -> PodLoad:
    engine = replica.engine
    prompt, generated = engine.prompt_tokens_total, engine.generated_total(now)
    rates = TokenRates(
        (prompt - replica.prompt_tokens) / ROUND_SECONDS,
        (generated - replica.generated_tokens) / ROUND_SECONDS,
    )
    replica.prompt_tokens, replica.generated_tokens = prompt, generated
    return PodLoad(engine.waiting, engine.in_flight - engine.waiting, engine.kv_utilization, rates=rates)
