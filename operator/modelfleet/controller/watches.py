"""Brings the cluster's changes into the cache, and their services' names to the work queue."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

import kopf

from modelfleet.api import kinds
from modelfleet.api.base import Json
from modelfleet.api.identity import ServiceKey
from modelfleet.api.kinds import Kind
from modelfleet.api.names import SERVICE_LABEL, digest
from modelfleet.controller.cache import ObjectCache, Versions, service_of
from modelfleet.controller.capacity import node_summary
from modelfleet.controller.queue import WorkQueue
from modelfleet.controller.reconciler import Reconciler
from modelfleet.kube.client import UNREACHABLE, ApiError, Kube

_RESYNC_SECONDS = 120
_SETTLE_SECONDS = 5
_WATCHED = (kinds.INFERENCE_SERVICES, *kinds.CHILDREN)

log = logging.getLogger(__name__)


class _NoDiffBase(kopf.DiffBaseStorage):
    """Keeps kopf from copying each event's object for a diff, which no `on.event` handler reads."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def watch_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.peering.standalone = True
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffBase()
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.chunk_size = 500
    settings.networking.request_timeout = 30
    settings.networking.connect_timeout = 10
    # kopf keeps a task and the last body of each object that changed for this long.
    settings.queueing.idle_timeout = 0.1
    for kind in kinds.CHILDREN:
        settings.watching.label_selectors[kind.group, kind.version, kind.plural] = SERVICE_LABEL
    return settings


class Watches:
    def __init__(self, kube: Kube, namespaces: Sequence[str], cache: ObjectCache, queue: WorkQueue) -> None:
        self._kube = kube
        self._namespaces = namespaces
        self._cache = cache
        self._queue = queue
        self._had_gap = asyncio.Event()
        self._node_states: dict[str, str] = {}

    async def fill(self) -> None:
        """List everything into the cache. Nothing is decided until then, as children would seem missing."""
        async for kind, item in self._everything(metadata_only=False):
            self._cache.put(kind, item)
        for key in sorted(self._cache.services()):
            self._queue.add(key)
        self._had_gap.set()

    def handlers(self, reconciler: Reconciler) -> kopf.OperatorRegistry:
        """Register the watches. They use only `on.event`: kopf's other handlers write on users' objects."""
        registry = kopf.OperatorRegistry()

        async def changed(event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
            item: Any = event["object"]
            if event["type"] is None:
                self._had_gap.set()  # A list, which does not say what was deleted since the last watch.
            is_gone = event["type"] == "DELETED"
            if self._cache.drop(param, item["metadata"]) if is_gone else self._cache.put(param, item):
                self._queue.add(service_of(param, item["metadata"]))

        async def node_changed(event: kopf.RawEvent, **_: Any) -> None:
            # Most events are heartbeats, which change nothing that the planner reads.
            node: Any = event["object"]
            name, state = node["metadata"]["name"], digest(node_summary(node))
            before = self._node_states.pop(name, None)
            if event["type"] != "DELETED":
                self._node_states[name] = state
            if self._node_states.get(name) != before:
                reconciler.nodes_changed()

        kopf.on.login(registry=registry)(kopf.login_via_client)
        kopf.on.event(*kinds.NODES, registry=registry)(node_changed)
        for kind in _WATCHED:
            kopf.on.event(*kind, param=kind, id=kind.plural, registry=registry)(changed)
        return registry

    async def keep_resyncing(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._had_gap.wait(), _RESYNC_SECONDS)
            await asyncio.sleep(_SETTLE_SECONDS)
            self._had_gap.clear()
            try:
                await self.resync()
            except (ApiError, *UNREACHABLE) as error:
                log.warning("the resync failed: %r", error)
                self._had_gap.set()

    async def resync(self) -> None:
        """Find what the watches missed, with one list for each kind however many services there are."""
        self._cache.forget_old_deletions()
        before = {key: self._cache.versions(key) for key in self._cache.services()}
        listed: dict[ServiceKey, Versions] = defaultdict(dict)
        async for kind, item in self._everything(metadata_only=True):
            meta = item["metadata"]
            listed[service_of(kind, meta)][kind, meta["name"]] = int(meta["resourceVersion"])
        await asyncio.sleep(1)  # Let events that are on their way arrive.
        for key in before.keys() | listed.keys():
            was, now = before.get(key, {}), self._cache.versions(key)
            unmoved = (place for place in was.keys() | listed[key].keys() if was.get(place) == now.get(place))
            if any(listed[key].get(place) != now.get(place) for place in unmoved):
                self._cache.doubted.add(key)
                self._queue.add(key)

    async def _everything(self, metadata_only: bool) -> AsyncIterator[tuple[Kind, Json]]:
        for kind in _WATCHED:
            selector = "" if kind == kinds.INFERENCE_SERVICES else SERVICE_LABEL
            async for item in self._kube.each_in(
                kind, self._namespaces, metadata_only=metadata_only, labelSelector=selector
            ):
                yield kind, item
