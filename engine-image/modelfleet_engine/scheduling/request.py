"""A request as the scheduler sees it."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to pick a token. The draw depends on the seed and the position, never on the batch."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    seed: int = 0


@dataclass(eq=False, kw_only=True)
class Request:
    """The scheduler owns one from `add` until it ends."""

    token_ids: list[int]  # The prompt, then the output so far.
    max_tokens: int
    stop_token_ids: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    prompt_tokens: int = field(init=False)
    computed_tokens: int = field(default=0, init=False)  # Those whose keys and values are in `pages`.
    pages: list[int] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.token_ids)

    @property
    def output_tokens(self) -> int:
        return len(self.token_ids) - self.prompt_tokens

    @property
    def uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.computed_tokens
