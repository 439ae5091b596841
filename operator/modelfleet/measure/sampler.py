"""Scrapes `/metrics` addresses for as long as something is being measured."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import aiohttp

from modelfleet.measure.readings import Reading, reading_of, wanted_lines

_TIMEOUT = aiohttp.ClientTimeout(total=10)
_LARGEST_BYTES = 32 * 2**20
_MOST_SCRAPES = 600


class Sampler:
    def __init__(self, session: aiohttp.ClientSession, urls: Sequence[str], counters: Sequence[str]) -> None:
        self._session = session
        self._counters = counters
        self._scrapes: dict[str, list[tuple[float, str]]] = {url: [] for url in urls}

    def reading(self, url: str) -> Reading | None:
        return reading_of(self._scrapes[url])

    @asynccontextmanager
    async def sampling(self, interval_seconds: float) -> AsyncIterator[None]:
        """An address that gives nothing the first time is left alone."""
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
        body = bytearray()
        try:
            async with self._session.get(url, timeout=_TIMEOUT, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    body += chunk
                    if response.status != 200 or len(body) > _LARGEST_BYTES:
                        return
        except (aiohttp.ClientError, TimeoutError):
            return
        if lines := wanted_lines(body.decode(errors="replace"), self._counters):
            self._scrapes[url].append((time.monotonic(), lines))
