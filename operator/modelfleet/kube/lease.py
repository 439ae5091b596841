"""The Lease that lets one operator replica act while the others wait."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

from modelfleet.api import kinds
from modelfleet.api.base import Json
from modelfleet.kube.client import UNREACHABLE, ApiError, Kube

NAME = "modelfleet-operator"
_DURATION_SECONDS = 15
_ACTING_SECONDS = 10  # The rest of the duration is for writes already sent.
_RETRY_SECONDS = 2
_CALL_SECONDS = 5

log = logging.getLogger(__name__)


class LeaseLost(Exception):
    """Another replica has taken the Lease, so this one must stop."""


class Lease:
    """Elects one leader. Each replica times the expiry on its own clock, so clocks need not agree."""

    def __init__(self, kube: Kube, namespace: str, identity: str) -> None:
        self._kube = kube
        self._namespace = namespace
        self._identity = identity
        self._held_until = 0.0
        self._last_spec: Json = {}
        self._changed_at = 0.0

    @property
    def is_held(self) -> bool:
        """Whether this replica may act. It may not once renewals fail, since another may take over."""
        return time.monotonic() < self._held_until

    async def acquire(self) -> None:
        """Wait until this replica holds the Lease. Raises ApiError if RBAC or a missing namespace bars it."""
        while True:
            try:
                await self._claim(may_take_over=True)
            except (ApiError, *UNREACHABLE) as error:
                if isinstance(error, ApiError) and error.status in (403, 404):
                    raise
                log.warning("taking the Lease failed: %r", error)
            if self.is_held:
                return
            left_seconds = self._changed_at + _DURATION_SECONDS - time.monotonic()
            await asyncio.sleep(left_seconds if 0 < left_seconds < _RETRY_SECONDS else _RETRY_SECONDS)

    async def keep(self) -> None:
        """Renew the Lease until cancelled. Raises LeaseLost if another replica has taken it."""
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                await self._claim(may_take_over=False)
            except (ApiError, *UNREACHABLE) as error:
                log.warning("renewing the Lease failed: %r", error)

    async def release(self) -> None:
        """Give the Lease up, so that a standby need not wait for its expiry. Call it after the last write."""
        self._held_until = 0
        with suppress(ApiError, *UNREACHABLE):
            async with asyncio.timeout(_CALL_SECONDS):
                live = await self._kube.get(kinds.LEASES, self._namespace, NAME)
                if live and live["spec"].get("holderIdentity") == self._identity:
                    await self._update(live, {"holderIdentity": None})

    async def _claim(self, may_take_over: bool) -> None:
        """Write this replica as the holder, unless another holds the Lease and still renews it."""
        started, stamp = time.monotonic(), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        async with asyncio.timeout(_CALL_SECONDS):
            live = await self._kube.get(kinds.LEASES, self._namespace, NAME)
            spec = live["spec"] if live else {}
            holder = spec.get("holderIdentity")
            if spec != self._last_spec:
                if may_take_over and holder and holder != self._last_spec.get("holderIdentity"):
                    log.info("%s holds the Lease", holder)
                self._last_spec, self._changed_at = spec, time.monotonic()
            if holder and holder != self._identity:
                if not may_take_over:
                    self._held_until = 0
                    raise LeaseLost(f"{holder} has taken the Lease")
                if started < self._changed_at + _DURATION_SECONDS:
                    return
            ours = {"holderIdentity": self._identity, "leaseDurationSeconds": _DURATION_SECONDS}
            ours |= {"renewTime": stamp} | ({} if holder == self._identity else {"acquireTime": stamp})
            if live:
                await self._update(live, ours)
            else:
                meta = {"namespace": self._namespace, "name": NAME}
                await self._kube.create(kinds.LEASES, {"metadata": meta, "spec": ours})
        self._held_until = started + _ACTING_SECONDS

    async def _update(self, live: Json, spec: Json) -> None:
        unchanged = {"resourceVersion": live["metadata"]["resourceVersion"]}
        await self._kube.merge(kinds.LEASES, self._namespace, NAME, {"metadata": unchanged, "spec": spec})
