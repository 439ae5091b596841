"""One step's plan and its outcome, as data. They are named tuples because each token makes some."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from modelfleet_engine.scheduling.request import FinishReason, Request, SamplingParams

Limit = Literal["sequences", "tokens", "kv"]


class TokenHistory(NamedTuple):
    """What penalties count."""

    token_ids: Sequence[int]  # The prompt, then the output so far.
    prompt_tokens: int


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. Decoding is a chunk of one; there is no other phase.

    It holds only plain values, so it can be sent to another process.
    """

    token_ids: Sequence[int]
    start_position: int
    pages: tuple[int, ...]  # From position 0, at least as far as this chunk's last token.
    sampling: SamplingParams | None  # None while more of the prompt is to come.
    draft_tokens: int = 0  # How many of the last `token_ids` are guesses. 0 if either field below is set.
    history: TokenHistory | None = None  # Set if `sampling` has penalties.
    allowed: bytes | None = None  # Token t may be picked if `allowed[t // 8] >> t % 8 & 1`.

    @property
    def end_position(self) -> int:
        return self.start_position + len(self.token_ids)

    @property
    def logit_rows(self) -> int:
        """How many of its last tokens need logits."""
        return 1 + self.draft_tokens if self.sampling else 0


class Logprobs(NamedTuple):
    """Of the model's own distribution, before any mask, bias, penalty or temperature."""

    chosen: float
    top: Sequence[tuple[int, float]]  # The likeliest first.


class Sampled(NamedTuple):
    """What a chunk gave: the guesses that held, then one more token. No token fails its request."""

    token_ids: Sequence[int]
    logprobs: Sequence[Logprobs] = ()  # One for each token, if they were asked for.


class StepPlan(NamedTuple):
    requests: Sequence[Request]
    chunks: Sequence[Chunk]  # One for each of `requests`.
    admitted: Sequence[Request]  # Those that joined the batch in this step, new or once preempted.
    preempted: Sequence[Request]
    held_back_by: Limit | None  # None if the step does all the work there is.


class Output(NamedTuple):
    request: Request
    token_ids: Sequence[int]  # Empty only when the request ends in an error.
    logprobs: Sequence[Logprobs]
    finish_reason: FinishReason | None
