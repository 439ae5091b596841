"""Scrapes metrics pages repeatedly while a command measures something."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import aiohttp

from modelfleet.telemetry.exposition import wanted_lines
from modelfleet.telemetry.fetch import fetch_text
from modelfleet.telemetry.metric_names import GAUGES
from modelfleet.telemetry.readings import Reading, reading_of

_TIMEOUT_SECONDS = 10
_LARGEST_BYTES = 32 * 2**20
_MOST_SCRAPES = 600


class Sampler:
    """Keeps the gauges and the given counters. It parses them only afterwards, so as not to skew timings."""

    def __init__(self, session: aiohttp.ClientSession, urls: Sequence[str], counters: Sequence[str]) -> None:
        self._session = session
        self._names = (*GAUGES, *counters)
        self._scrapes: dict[str, list[tuple[float, str]]] = {url: [] for url in urls}

    def reading(self, url: str) -> Reading | None:
        return reading_of(self._scrapes[url])

    @asynccontextmanager
    async def sampling(self, interval_seconds: float) -> AsyncIterator[None]:
        """Scrape before, during and after the block. An address that gives nothing at first is left alone."""
        await asyncio.gather(*map(self._scrape, self._scrapes))
        urls = [url for url, scrapes in self._scrapes.items() if scrapes]
        tasks = [asyncio.create_task(self._keep_scraping(url, interval_seconds)) for url in urls]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*map(self._scrape, urls))

    async def _keep_scraping(self, url: str, interval_seconds: float) -> None:
        while True:
            await asyncio.sleep(interval_seconds)
            await self._scrape(url)
            if len(self._scrapes[url]) > _MOST_SCRAPES:
                del self._scrapes[url][1::2]
                interval_seconds *= 2

    async def _scrape(self, url: str) -> None:
        page = await fetch_text(self._session, url, _TIMEOUT_SECONDS, _LARGEST_BYTES)
        if lines := wanted_lines(page or "", self._names):
            self._scrapes[url].append((time.monotonic(), lines))
