"""The work queue. It holds only names, each at most once, and never gives one to two workers."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from prometheus_client import CollectorRegistry

from modelfleet.api.identity import ServiceKey
from modelfleet.controller.queue_metrics import QueueMetrics

_FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 30

log = logging.getLogger(__name__)

Work = Callable[[ServiceKey], Awaitable[float | None]]
"""Works on one service, and returns the seconds after which to do so again, if any."""


class WorkQueue:
    def __init__(self, registry: CollectorRegistry | None = None) -> None:
        self._ready: asyncio.Queue[ServiceKey] = asyncio.Queue()
        self._wanted_at: dict[ServiceKey, float] = {}
        self._started_at: dict[ServiceKey, float] = {}
        self._timers: dict[ServiceKey, asyncio.TimerHandle] = {}
        self._backoff_seconds: dict[ServiceKey, float] = {}
        self._metrics = QueueMetrics(registry)
        self._metrics.depth.set_function(lambda: len(self._wanted_at))

    def add(self, key: ServiceKey) -> None:
        if key not in self._wanted_at:
            self._wanted_at[key] = time.monotonic()
            if key not in self._started_at:
                self._ready.put_nowait(key)

    def longest_running_seconds(self) -> float:
        now = time.monotonic()
        return now - min(self._started_at.values(), default=now)

    async def serve(self, work: Work) -> None:
        while True:
            key = await self._ready.get()
            self._metrics.wait_seconds.observe(time.monotonic() - self._wanted_at.pop(key))
            if timer := self._timers.pop(key, None):
                timer.cancel()
            self._started_at[key] = time.monotonic()
            delay_seconds = await self._attempt(work, key)
            self._metrics.reconcile_seconds.observe(time.monotonic() - self._started_at.pop(key))
            if key in self._wanted_at:
                self._ready.put_nowait(key)
            elif delay_seconds is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay_seconds, self.add, key)

    async def _attempt(self, work: Work, key: ServiceKey) -> float | None:
        backoff_seconds = self._backoff_seconds.pop(key, _FIRST_BACKOFF_SECONDS)
        try:
            return await work(key)
        except Exception as error:
            self._metrics.errors.inc()
            log.warning("%s: retrying in %g s after %r", key, backoff_seconds, error)
            self._backoff_seconds[key] = min(2 * backoff_seconds, _LONGEST_BACKOFF_SECONDS)
            return backoff_seconds
