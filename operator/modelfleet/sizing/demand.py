"""The traffic that a spec describes, with its defaults filled in."""

from dataclasses import dataclass, replace
from typing import Self

from modelfleet.api.plan import Unplannable
from modelfleet.api.spec import Spec
from modelfleet.api.units import duration_seconds
from modelfleet.model.facts import ModelFacts
from modelfleet.sizing.memory import round_up
from modelfleet.sizing.profiles import EngineProfile

CONTEXT_STEP_TOKENS = 256
_PROMPT_TOKENS = 1000
_OUTPUT_TOKENS = 200
_PASSAGE_TOKENS = 256
_PEAK_FACTOR = 2
_UNKNOWN_CONTEXT_TOKENS = 8192
_CONTEXT_PER_MEAN = 4


@dataclass(frozen=True)
class Demand:
    prompt_tokens: int
    output_tokens: int
    prompt_given: bool
    output_given: bool
    concurrency: int | None
    qps: float | None
    peak_factor: float
    response_seconds: float | None
    ttft_seconds: float | None
    tpot_seconds: float | None

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def tokens_given(self) -> bool:
        return self.prompt_given or self.output_given

    @property
    def volume_given(self) -> bool:
        return bool(self.qps or self.concurrency)

    @property
    def least_tokens(self) -> int:
        """The shortest context that holds the token counts that were given."""
        prompt = self.prompt_tokens if self.prompt_given else 1
        return prompt + (self.output_tokens if self.output_given else min(1, self.output_tokens))

    def within(self, context: int) -> Self:
        """Shrink the assumed token counts to fit a short context. Counts that the spec gives stay."""
        if self.tokens <= context or self.least_tokens > context:
            return self
        if self.prompt_given:
            prompt = self.prompt_tokens
        elif self.output_given:
            prompt = context - self.output_tokens
        else:
            prompt = context * self.prompt_tokens // self.tokens
        return replace(self, prompt_tokens=prompt, output_tokens=context - prompt)


def read_demand(spec: Spec, model: ModelFacts | None = None) -> Demand:
    traffic, slo = spec.traffic, spec.slo
    generates = (spec.task or (model.task if model else "generate")) == "generate"
    return Demand(
        prompt_tokens=traffic.prompt_tokens or (_PROMPT_TOKENS if generates else _PASSAGE_TOKENS),
        output_tokens=(traffic.output_tokens or _OUTPUT_TOKENS) if generates else 0,
        prompt_given=traffic.prompt_tokens is not None,
        output_given=traffic.output_tokens is not None,
        concurrency=traffic.concurrency,
        qps=traffic.qps,
        peak_factor=traffic.peak_factor or _PEAK_FACTOR,
        response_seconds=traffic.response_seconds,
        ttft_seconds=duration_seconds(slo.ttft) if slo.ttft else None,
        tpot_seconds=duration_seconds(slo.tpot) if slo.tpot else None,
    )


def wanted_context(spec: Spec, model: ModelFacts, profile: EngineProfile) -> int:
    """Return the context length to use if memory allows.

    The spec's token counts are means, so it leaves room for longer requests. Raises Unplannable if the spec
    asks for more than the model or `engine.maxModelLen` allows.
    """
    demand, given, limit = read_demand(spec, model), spec.engine.max_model_len, model.context_tokens
    if given and limit and given > limit and not profile.extends_context(spec):
        raise Unplannable(
            "InvalidSpec",
            f"engine.maxModelLen is {given}, but the model has positions for only {limit} tokens. "
            f"Set it to {limit} or less.",
        )
    longest = given or limit
    if longest and demand.least_tokens > longest:
        bound, fix = (
            ("engine.maxModelLen", "raise it") if given else ("the model's context", "pick another model")
        )
        raise Unplannable(
            "InvalidSpec",
            f"traffic.promptTokens and outputTokens come to {demand.least_tokens} tokens, more than "
            f"{bound} of {longest}. Lower them, or {fix}.",
        )
    if given:
        return given
    # Where every request reserves the whole context, a long one is dear.
    wanted = round_up(demand.tokens * (_CONTEXT_PER_MEAN if profile.paged else 2), CONTEXT_STEP_TOKENS)
    if profile.paged and not demand.tokens_given:
        wanted = _UNKNOWN_CONTEXT_TOKENS
    if model.task != "generate":
        wanted = min(wanted, spec.engine.max_num_batched_tokens or wanted)  # An input takes one step.
    return min(wanted, limit or wanted)
