"""Scrapes each service's ready pods, and wakes its reconciler when the load changes a decision."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp

from modelfleet.api.identity import ServiceKey
from modelfleet.api.units import duration_seconds
from modelfleet.controller.load_watch import Endpoint, LoadWatch
from modelfleet.scaling.demand import Load, wanted_replicas
from modelfleet.scaling.gauges import read_load
from modelfleet.scaling.history import History
from modelfleet.scaling.replicas import choose_replicas

_INTERVAL_SECONDS = 2
_TIMEOUT = aiohttp.ClientTimeout(total=4)
_LARGEST_METRICS_BYTES = 4 * 2**20

log = logging.getLogger(__name__)


@dataclass
class Readings:
    history: History = field(default_factory=History)
    kv_cache_tokens: dict[str, int] = field(default_factory=dict)


@dataclass
class _Followed:
    watch: LoadWatch
    readings: Readings = field(default_factory=Readings)
    task: asyncio.Task[None] | None = None


class Monitor:
    """One task a service, so that pods which hang delay no other service."""

    def __init__(self, session: aiohttp.ClientSession, wake: Callable[[ServiceKey], None]) -> None:
        self._session = session
        self._wake = wake
        self._followed: dict[ServiceKey, _Followed] = {}

    def readings(self, key: ServiceKey, uid: str | None) -> Readings:
        followed = self._followed.get(key)
        return followed.readings if followed and followed.watch.uid == uid else Readings()

    def follow(self, key: ServiceKey, watch: LoadWatch | None) -> None:
        followed = self._followed.get(key)
        if followed and watch and followed.watch.uid == watch.uid:
            followed.watch = watch
            return
        if followed and followed.task:
            followed.task.cancel()
            del self._followed[key]
        if watch:
            followed = self._followed[key] = _Followed(watch)
            followed.task = asyncio.create_task(self._keep_sampling(key, followed))

    def stop(self) -> None:
        for key in list(self._followed):
            self.follow(key, None)

    async def _keep_sampling(self, key: ServiceKey, followed: _Followed) -> None:
        while True:
            started = time.monotonic()
            try:
                if await self._sample(followed):
                    self._wake(key)
            except Exception:
                log.exception("%s: reading the load failed", key)
            await asyncio.sleep(max(0, started + _INTERVAL_SECONDS - time.monotonic()))

    async def _sample(self, followed: _Followed) -> bool:
        """Whether there is news."""
        endpoints = followed.watch.endpoints
        loads = await asyncio.gather(*map(self._scrape, endpoints))
        watch, before = followed.watch, followed.readings
        policy = watch.spec.autoscaling
        wish = wanted_replicas(loads, watch.scale.replicas, watch.sizing.shape.max_num_seqs, policy)
        history = before.history.adding(wish, time.monotonic(), duration_seconds(policy.scale_down_delay))
        capacities: dict[str, int] = {}
        for endpoint, load in zip(endpoints, loads, strict=True):
            if tokens := load and load.kv_cache_tokens:
                capacities[endpoint.revision] = min(tokens, capacities.get(endpoint.revision, tokens))
        followed.readings = Readings(history, capacities or before.kv_cache_tokens)
        return (
            followed.readings.kv_cache_tokens != before.kv_cache_tokens
            or choose_replicas(watch.spec, watch.sizing, watch.scale, history) != watch.scale
        )

    async def _scrape(self, endpoint: Endpoint) -> Load | None:
        body = bytearray()
        try:
            async with self._session.get(endpoint.url, timeout=_TIMEOUT, allow_redirects=False) as response:
                if response.status != 200:
                    return None
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > _LARGEST_METRICS_BYTES:
                        return None
        except (aiohttp.ClientError, TimeoutError):
            return None
        return read_load(body.decode(errors="replace"), endpoint.metrics)
