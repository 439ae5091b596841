"""The work queue. It holds only names, each at most once, and never gives one to two workers."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from modelfleet.api.identity import ServiceKey

_FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 30

log = logging.getLogger(__name__)

Work = Callable[[ServiceKey], Awaitable[float | None]]
"""Returns the seconds after which it wants the key again, if it does."""


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[ServiceKey] = asyncio.Queue()
        self._wanted: set[ServiceKey] = set()
        self._started_at: dict[ServiceKey, float] = {}
        self._timers: dict[ServiceKey, asyncio.TimerHandle] = {}
        self._backoff_seconds: dict[ServiceKey, float] = {}

    def add(self, key: ServiceKey) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._started_at:
                self._ready.put_nowait(key)

    def longest_running_seconds(self) -> float:
        now = time.monotonic()
        return now - min(self._started_at.values(), default=now)

    async def serve(self, work: Work) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            self._started_at[key] = time.monotonic()
            delay_seconds = await self._attempt(work, key)
            del self._started_at[key]
            if key in self._wanted:
                self._ready.put_nowait(key)
            elif delay_seconds is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay_seconds, self.add, key)

    async def _attempt(self, work: Work, key: ServiceKey) -> float | None:
        backoff_seconds = self._backoff_seconds.pop(key, _FIRST_BACKOFF_SECONDS)
        try:
            return await work(key)
        except Exception as error:
            log.warning("%s: retrying in %g s after %r", key, backoff_seconds, error)
            self._backoff_seconds[key] = min(2 * backoff_seconds, _LONGEST_BACKOFF_SECONDS)
            return backoff_seconds
