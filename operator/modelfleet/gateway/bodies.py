"""Bounds the memory of request bodies, which are kept for retries until their answer begins."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from modelfleet.gateway.errors import Refusal, RequestOutcome

_BUDGET_BYTES = 256 << 20
_SHORT_QUEUE = 4
_UPLOAD_SECONDS = 60


class BodyBudget:
    def __init__(self, max_body_bytes: int, budget_bytes: int = _BUDGET_BYTES) -> None:
        self._max_body_bytes = max_body_bytes
        self._budget_bytes = max(budget_bytes, 2 * max_body_bytes)
        self._shares: dict[int, int] = {}
        self._used_bytes = 0

    @contextmanager
    def accounting_for(self, request: web.BaseRequest) -> Iterator[None]:
        """Release the request's share of the budget when the block ends, however it ends."""
        try:
            yield
        finally:
            self.release(request)

    async def read(self, request: web.BaseRequest) -> bytes:
        """Read the body and charge it to the budget. Raises Refusal if it is too large or too slow."""
        self._check_size(request.content_length or 0)
        if request.version == HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        chunks = []
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                while chunk := await request.content.readany():
                    chunks.append(chunk)
                    self._shares[id(request)] = size = self._shares.get(id(request), 0) + len(chunk)
                    self._used_bytes += len(chunk)
                    self._check_size(size)
                    self._check_budget(self._budget_bytes)
        except TimeoutError:
            raise Refusal(408, "upload_timeout", f"The body took over {_UPLOAD_SECONDS} s to send.") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise Refusal(400, "invalid_body", "The body is not encoded as its headers say.") from None
        return b"".join(chunks)

    def check_room_to_hold(self, already_held: int) -> None:
        """Refuse to queue a request once bodies fill three quarters of the budget, or half for a long queue.

        That way one backlog leaves room for other services to wake and to answer.
        """
        quarters = 2 if already_held >= _SHORT_QUEUE else 3
        self._check_budget(self._budget_bytes * quarters // 4)

    def release(self, request: web.BaseRequest) -> None:
        self._used_bytes -= self._shares.pop(id(request), 0)

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_body_bytes:
            message = f"The body is over {self._max_body_bytes} bytes, the chart's gateway.maxBodySize."
            raise Refusal(413, "body_too_large", message)

    def _check_budget(self, budget_bytes: int) -> None:
        if self._used_bytes > budget_bytes:
            message = "The gateway has no memory for more waiting requests. Try again later."
            raise Refusal(429, "queue_full", message, RequestOutcome.QUEUE_FULL)
