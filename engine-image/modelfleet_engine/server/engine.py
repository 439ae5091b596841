"""The model loop as the event loop sees it: a request goes in and pieces of text come out."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from modelfleet_engine.errors import RequestError
from modelfleet_engine.loading import LoadedModel
from modelfleet_engine.model_loop import ModelLoop, StepReport
from modelfleet_engine.scheduling.request import FinishReason, Request
from modelfleet_engine.scheduling.scheduler import Limits, Load, Scheduler
from modelfleet_engine.scheduling.step import Output
from modelfleet_engine.server.metrics import Metrics
from modelfleet_engine.server.text_stream import TextStream
from modelfleet_engine.settings import Settings

_LAST_STEP_SECONDS = 5


@dataclass(frozen=True)
class Piece:
    text: str
    finish_reason: FinishReason | None


@dataclass
class Generation:
    request: Request
    text: TextStream
    arrival_seconds: float
    last_token_seconds: float = 0
    output_tokens: int = 0  # The request's own count runs ahead, on the model loop's thread.
    ready: asyncio.Queue[Piece | RequestError] = field(default_factory=asyncio.Queue)

    async def pieces(self) -> AsyncIterator[Piece]:
        while True:
            piece = await self.ready.get()
            if isinstance(piece, RequestError):
                raise piece
            yield piece
            if piece.finish_reason:
                return


class Engine:
    """Every method belongs to the event loop's thread."""

    def __init__(self, model: LoadedModel, settings: Settings) -> None:
        self.model = model
        self.failure: asyncio.Future[Exception] = asyncio.Future()
        self._refusal: RequestError | None = None
        self._generations: dict[Request, Generation] = {}
        limits = Limits(
            max_num_seqs=settings.max_num_seqs,
            max_num_batched_tokens=settings.max_num_batched_tokens,
            kv_pages=model.backend.kv_pages,
        )
        post = asyncio.get_running_loop().call_soon_threadsafe
        self._loop = ModelLoop(
            Scheduler(limits),
            model.backend,
            on_step=lambda report: post(self._deliver, report),
            on_failure=lambda error: post(self._break_down, error),
        )
        self.metrics = Metrics(model, self.load)
        self._loop.start()

    def load(self) -> Load:
        # Arrivals reach the scheduler only between steps, and a step can take seconds.
        load = self._loop.load
        return load._replace(waiting=max(0, len(self._generations) - load.running))

    @contextmanager
    def generate(self, request: Request, text: TextStream, arrival_seconds: float) -> Iterator[Generation]:
        """Leaving the block early, as when the client goes away, aborts the request."""
        if self._refusal:
            raise self._refusal
        generation = self._generations[request] = Generation(request, text, arrival_seconds)
        self._loop.add(request)
        try:
            yield generation
        finally:
            if request in self._generations:
                self._loop.abort(request)
                self._end(generation, "abort")

    async def stop(self) -> None:
        """Fails whatever is still unfinished."""
        self._refuse_all(RequestError("The server shut down before this request finished.", status=503))
        await asyncio.to_thread(self._loop.stop, _LAST_STEP_SECONDS)

    def _deliver(self, report: StepReport) -> None:
        self.metrics.record_step(report.plan)
        for output in report.outputs:
            if generation := self._generations.get(output.request):
                self._advance(generation, output)

    def _advance(self, generation: Generation, output: Output) -> None:
        if not output.token_ids:
            self._fail(generation, RequestError("The model's output was not a number.", status=500))
            return
        self._count_token(generation)
        reason = output.finish_reason
        text = "" if reason == "stop" else generation.text.push(output.token_ids[0])
        if reason:
            text += generation.text.flush()
        if generation.text.is_stopped:
            self._loop.abort(output.request)
            reason = "stop"
        if text or reason:
            generation.ready.put_nowait(Piece(text, reason))
        if reason:
            self._end(generation, reason)

    def _count_token(self, generation: Generation) -> None:
        now = time.monotonic()
        if generation.output_tokens == 0:
            self.metrics.record_first_token(
                generation.request.prompt_tokens, now - generation.arrival_seconds
            )
        else:
            self.metrics.record_next_token(now - generation.last_token_seconds)
        generation.last_token_seconds = now
        generation.output_tokens += 1

    def _end(self, generation: Generation, reason: FinishReason) -> None:
        del self._generations[generation.request]
        seconds = time.monotonic() - generation.arrival_seconds
        self.metrics.record_end(reason, generation.request.prompt_tokens, generation.output_tokens, seconds)

    def _fail(self, generation: Generation, error: RequestError) -> None:
        generation.ready.put_nowait(error)
        self._end(generation, "error")

    def _refuse_all(self, error: RequestError) -> None:
        self._refusal = error
        for generation in list(self._generations.values()):
            self._fail(generation, error)

    def _break_down(self, error: Exception) -> None:
        self._refuse_all(RequestError("The model loop failed. See the server's log.", status=500))
        self.failure.set_result(error)
