"""Reads pods over HTTP. Whatever goes wrong, the answer is None: unknown."""

import time
from dataclasses import replace

import aiohttp

from modelfleet.decide.load_watch import ScrapeTarget
from modelfleet.scaling.load import PodLoad
from modelfleet.telemetry.gauges import PodMetrics, TokenCounts

_TIMEOUT_SECONDS = 4
_LARGEST_BYTES = 4 * 2**20


async def fetch_text(session: aiohttp.ClientSession, url: str, timeout_seconds: float) -> str | None:
    body, timeout = bytearray(), aiohttp.ClientTimeout(total=timeout_seconds)
    try:
        async with session.get(url, timeout=timeout, allow_redirects=False) as response:
            if response.status != 200:
                return None
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > _LARGEST_BYTES:
                    return None
    except (aiohttp.ClientError, TimeoutError):
        return None
    return body.decode(errors="replace")


class Scraper:
    """One service's pods. It keeps each one's last counts, to turn the next into rates."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._counts: dict[str, tuple[TokenCounts, float]] = {}

    def keep_only(self, endpoints: list[ScrapeTarget]) -> None:
        self._counts = {e.pod: self._counts[e.pod] for e in endpoints if e.pod in self._counts}

    async def read(self, endpoint: ScrapeTarget) -> PodLoad | None:
        url = f"http://{endpoint.address}{endpoint.metrics_path}"
        if (text := await fetch_text(self._session, url, _TIMEOUT_SECONDS)) is None:
            return None
        series, now = PodMetrics.parse(text, endpoint.metrics), time.monotonic()
        load, counts = series.load(), series.token_counts()
        if load is None or counts is None:
            return load
        before = self._counts.get(endpoint.pod)
        self._counts[endpoint.pod] = counts, now
        return replace(load, rates=before and counts.rates_since(before[0], now - before[1]))
