"""A request as the scheduler sees it."""

from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, kw_only=True, slots=True)
class SamplingParams:
    """How to pick a token. The draw depends on the seed and the position, never on the batch.

    model/sampling.py defines what each field means, and the order in which they apply.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # Each token at most once. A bias may be -inf.
    logprobs: int | None = None  # How many of the likeliest tokens to report beside the chosen one.

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)

    def without(self, token_ids: frozenset[int]) -> "SamplingParams":
        bias = dict(self.logit_bias) | dict.fromkeys(token_ids, float("-inf"))
        return replace(self, logit_bias=tuple(bias.items()))


class Grammar(Protocol):
    """Follows one request's output, and says what may come next."""

    def allowed(self) -> bytes | None:
        """A mask in the form of `Chunk.allowed`, or None if any token may come."""

    def accept(self, token_id: int) -> bool:
        """False if the grammar can't go on."""


@dataclass(eq=False, kw_only=True, slots=True)
class Request:
    """The scheduler owns one from `add` until it ends."""

    token_ids: list[int]  # The prompt, then the output so far.
    max_tokens: int
    min_tokens: int = 0  # No stop token is picked before this many.
    stop_token_ids: frozenset[int] = frozenset()
    sampling: SamplingParams = field(default_factory=SamplingParams)
    cache_salt: str = ""  # Requests share cached pages only if they share this.
    grammar: Grammar | None = field(default=None, init=False)
    prompt_tokens: int = field(init=False)
    cached_tokens: int | None = field(default=None, init=False)  # Its hit when it was first admitted.
    computed_tokens: int = field(default=0, init=False)  # Those whose keys and values are in `pages`.
    pages: tuple[int, ...] = field(default=(), init=False)
    published_pages: int = field(default=0, init=False)  # How many of `pages` are in the prefix cache.
    # Whether a token's pick depends on more than `sampling`. Such a request is never drafted for.
    has_stateful_sampling: bool = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.token_ids)
        self.has_stateful_sampling = bool(self.sampling.has_penalties or self.min_tokens)

    def follow(self, grammar: Grammar) -> None:
        self.grammar, self.has_stateful_sampling = grammar, True

    @property
    def output_tokens(self) -> int:
        return len(self.token_ids) - self.prompt_tokens
