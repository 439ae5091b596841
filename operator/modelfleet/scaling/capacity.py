"""What one replica can do, by the planner's own arithmetic."""

from dataclasses import dataclass, replace

from modelfleet.api.spec import Spec
from modelfleet.model.facts import ModelFacts
from modelfleet.sizing.choices import speed_on_cpu
from modelfleet.sizing.demand import read_demand
from modelfleet.sizing.profiles import EngineProfile, ModelSetup
from modelfleet.sizing.roofline import Roofline
from modelfleet.sizing.shape import PodShape, Sizing

# The scaler aims for these where the spec gives no SLO.
DEFAULT_TTFT_SECONDS = 2.0
DEFAULT_TPOT_SECONDS = 0.1

_ALIKE_WITHIN = 0.1
_COMPARED_PROMPT_TOKENS = 2048


@dataclass(frozen=True)
class Pace:
    """How fast a replica is, and how fast it has to be."""

    prefill_tokens_per_second: float
    step_tokens: int
    empty_step_seconds: float
    """The time of a step that reads only the weights."""
    full_cache_seconds: float
    """The time that reading a full KV cache adds to a step."""
    ttft_seconds: float
    tpot_seconds: float
    prompt_tokens: int
    """The declared size of a prompt. Like `request_kv_utilization`, it is used until requests are seen."""
    request_kv_utilization: float
    max_model_len: int


@dataclass(frozen=True)
class ReplicaCapacity:
    """What one replica of one revision can hold, and how fast it is."""

    max_num_seqs: int
    pace: Pace | None = None
    """It is None without a data sheet. A CPU has none: its cores are of any kind, shared, and may burst."""
    requests: int = 1
    """The requests of the declared size that it holds at once, within the SLO."""
    kv_cache_tokens: int = 1
    prefill_seconds: float | None = None
    """The estimated time to prefill a prompt of a fixed size, which is only used to compare revisions."""

    def replaces(self, old: "ReplicaCapacity") -> float:
        """Return how many old replicas one of these can replace, whether memory or speed is the limit.

        Replicas that differ by less than the estimates' own error count as alike.
        """
        ratio = self.requests / old.requests
        if self.prefill_seconds and old.prefill_seconds:
            ratio = min(ratio, old.prefill_seconds / self.prefill_seconds)
        return 1 if abs(ratio - 1) <= _ALIKE_WITHIN else ratio


def replica_roofline(
    spec: Spec, facts: ModelFacts, profile: EngineProfile, shape: PodShape
) -> Roofline | None:
    """Return the speed model of one replica, or None for a card of unknown speed."""
    gpu, facts = shape.gpu, profile.as_run(spec, facts)
    speed = gpu.speed if gpu else speed_on_cpu(spec, facts, shape.cpu_cores)
    if speed is None:
        return None
    setup = ModelSetup(spec, facts, gpu.count if gpu else 0)
    demand = read_demand(spec, facts).within(shape.max_model_len)
    sizes = setup.gpus, profile.weights_bytes(setup), profile.cache(setup)
    return Roofline(
        facts, profile.speed(speed, setup.gpus), *sizes, demand.prompt_tokens, demand.output_tokens
    )


def replica_capacity(
    spec: Spec, facts: ModelFacts, profile: EngineProfile, sizing: Sizing
) -> ReplicaCapacity:
    shape, demand = sizing.shape, read_demand(spec, facts)
    roofline = replica_roofline(spec, facts, profile, shape)
    capacity = ReplicaCapacity(
        shape.max_num_seqs,
        requests=max(1, sizing.plan.concurrency_per_replica),
        kv_cache_tokens=max(1, sizing.plan.kv_cache_tokens),
        prefill_seconds=roofline.step_seconds(0, _COMPARED_PROMPT_TOKENS) if roofline else None,
    )
    if roofline is None or shape.gpu is None or roofline.model.task != "generate":
        return capacity
    context = roofline.prompt_tokens + roofline.output_tokens // 2
    share = min(1, roofline.cache.sequence_bytes(context) / max(1, shape.kv_cache_bytes))
    # A typical batch, as a mixture of experts reads more of its weights for more tokens.
    batch = max(1, sizing.plan.concurrency_per_replica // 2)
    empty_step_seconds = roofline.step_seconds_at(batch, 0, 0, 0)
    cache_seconds = roofline.step_seconds(batch, 0) - empty_step_seconds
    step_tokens = shape.max_num_batched_tokens
    pace = Pace(
        prefill_tokens_per_second=step_tokens / roofline.step_seconds(0, step_tokens),
        step_tokens=step_tokens,
        empty_step_seconds=empty_step_seconds,
        full_cache_seconds=cache_seconds / (batch * share),
        ttft_seconds=demand.ttft_seconds or DEFAULT_TTFT_SECONDS,
        tpot_seconds=demand.tpot_seconds or DEFAULT_TPOT_SECONDS,
        prompt_tokens=roofline.prompt_tokens,
        request_kv_utilization=share,
        max_model_len=shape.max_model_len,
    )
    return replace(capacity, pace=pace)
