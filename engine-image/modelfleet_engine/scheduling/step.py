"""One step's plan and its outcome, as data."""

from dataclasses import dataclass
from typing import Literal

from modelfleet_engine.scheduling.request import FinishReason, Request, Sampling

Limit = Literal["sequences", "tokens", "kv"]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. Decoding is a chunk of one; there is no other phase.

    It holds only plain values, so it can be sent to another process.
    """

    token_ids: tuple[int, ...]
    start_position: int
    pages: tuple[int, ...]  # From position 0, at least as far as this chunk's last token.
    sampling: Sampling | None  # None while more of the prompt is to come.

    @property
    def end_position(self) -> int:
        return self.start_position + len(self.token_ids)


@dataclass(frozen=True)
class StepPlan:
    requests: tuple[Request, ...]
    chunks: tuple[Chunk, ...]  # One for each of `requests`.
    preempted: tuple[Request, ...]
    held_back_by: Limit | None  # None if the step does all the work there is.


@dataclass(frozen=True, slots=True)
class Output:
    request: Request
    token_id: int | None  # None only when the request ends without a token.
    finish_reason: FinishReason | None
