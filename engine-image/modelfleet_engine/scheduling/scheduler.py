"""Continuous batching under a sequence limit, a token budget and the KV cache's size."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from modelfleet_engine.footprint import PAGE_TOKENS
from modelfleet_engine.scheduling.pages import PagePool, pages_for
from modelfleet_engine.scheduling.request import FinishReason, Request
from modelfleet_engine.scheduling.step import Chunk, Limit, Output, StepPlan


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_pages: int


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    kv_usage: float


class Scheduler:
    """Call `plan`, compute its chunks, then `account`. Add and abort only between steps.

    `running` followed by `waiting` is always in order of arrival. Only the newest running request is
    ever preempted, so the oldest always advances and none starves.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pages = PagePool(limits.kv_pages)
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def load(self) -> Load:
        return Load(len(self.running), len(self.waiting), 1 - self.pages.free_pages / self.pages.total_pages)

    def add(self, request: Request) -> None:
        if request.prompt_tokens < 1 or request.max_tokens < 1:
            raise ValueError("a request needs at least one prompt token and one output token")
        if request.prompt_tokens + request.max_tokens > self.limits.kv_pages * PAGE_TOKENS:
            raise ValueError("the request is longer than the whole KV cache")
        self.waiting.append(request)

    def abort(self, request: Request) -> None:
        """Frees the request's pages. It is harmless to abort one that has ended."""
        if request in self.running:
            self._retire(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def plan(self) -> StepPlan:
        preempted = self._make_room()
        budget_tokens = self.limits.max_num_batched_tokens
        held_back_by: Limit | None = None
        chunks: list[Chunk] = []
        # Only the newest running request can be partway through its prompt, so streams go first.
        while len(chunks) < len(self.running) or self.waiting:
            if len(chunks) == len(self.running):
                if held_back_by := "kv" if preempted else self._limit_on_admission(budget_tokens):
                    break
                self._admit()
            request = self.running[len(chunks)]
            chunks.append(_next_chunk(request, budget_tokens))
            budget_tokens -= len(chunks[-1].token_ids)
            if chunks[-1].sampling is None:
                held_back_by = "tokens"
                break
        return StepPlan(tuple(self.running), tuple(chunks), tuple(preempted), held_back_by)

    def account(self, plan: StepPlan, sampled: Sequence[int | None]) -> list[Output]:
        """Takes a token for each chunk that samples, in order. None fails that request alone."""
        for request, chunk in zip(plan.requests, plan.chunks, strict=True):
            request.computed_tokens = chunk.end_position
        due = [request for request in plan.requests if request.uncomputed_tokens == 0]
        return [self._append(request, token_id) for request, token_id in zip(due, sampled, strict=True)]

    def _make_room(self) -> list[Request]:
        """Gives each running request pages for all its tokens, at the newest ones' expense."""
        preempted = []
        index = 0
        while index < len(self.running):
            request = self.running[index]
            if self.pages.grow(request.pages, len(request.token_ids)):
                index += 1
                continue
            victim = self.running[-1]
            self._retire(victim)
            victim.computed_tokens = 0
            self.waiting.appendleft(victim)
            preempted.append(victim)
        return preempted

    def _limit_on_admission(self, budget_tokens: int) -> Limit | None:
        if len(self.running) >= self.limits.max_num_seqs:
            return "sequences"
        # The whole prompt must fit, or its first chunks would be computed only to be thrown away.
        if pages_for(len(self.waiting[0].token_ids)) > self.pages.free_pages:
            return "kv"
        return "tokens" if budget_tokens == 0 else None

    def _admit(self) -> None:
        request = self.waiting.popleft()
        self.pages.grow(request.pages, len(request.token_ids))
        self.running.append(request)

    def _append(self, request: Request, token_id: int | None) -> Output:
        reason: FinishReason | None = None
        if token_id is None:
            reason = "error"
        else:
            request.token_ids.append(token_id)
            if token_id in request.stop_token_ids:
                reason = "stop"
            elif request.output_tokens >= request.max_tokens:
                reason = "length"
        if reason:
            self._retire(request)
        return Output(request, token_id, reason)

    def _retire(self, request: Request) -> None:
        self.running.remove(request)
        self.pages.release(request.pages)


def _next_chunk(request: Request, budget_tokens: int) -> Chunk:
    start = request.computed_tokens
    return Chunk(
        token_ids=tuple(request.token_ids[start : start + budget_tokens]),
        start_position=start,
        pages=tuple(request.pages),
        sampling=request.sampling if request.uncomputed_tokens <= budget_tokens else None,
    )
