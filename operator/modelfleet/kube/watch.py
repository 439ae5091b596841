"""Keeps a local copy of a kind's objects. While the API server is down, the last copy stands."""

import asyncio
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Generic, TypeVar

from modelfleet.api.base import Json
from modelfleet.api.identity import ServiceKey
from modelfleet.api.kinds import Kind
from modelfleet.kube.client import UNREACHABLE, ApiError, Kube, cause_of

T = TypeVar("T")

# Pages are small, since whole objects take far more memory than what is kept of them.
_PAGE_OBJECTS = 200
_FIRST_BACK_OFF_SECONDS = 0.25
_LONGEST_BACK_OFF_SECONDS = 5

log = logging.getLogger(__name__)


class Informer(Generic[T]):
    """Lists and then watches one kind in the given namespaces, or in the whole cluster if none is given.

    `read` reduces an object to the part that is kept. `publish` gets all the kept parts by namespace and
    name: first when every namespace has been listed, then after each new list or change to a kept part.
    """

    def __init__(
        self,
        kube: Kube,
        kind: Kind,
        namespaces: Sequence[str],
        read: Callable[[Json], T],
        publish: Callable[[Mapping[ServiceKey, T]], None],
        **selectors: str,
    ) -> None:
        self._kube = kube
        self._kind = kind
        self._namespaces = set(namespaces) or {""}
        self._read = read
        self._publish = publish
        self._selectors = selectors
        self._objects: dict[str, dict[ServiceKey, T]] = {}
        self._in_sync: set[str] = set()

    @property
    def is_in_sync(self) -> bool:
        """Whether every namespace is being followed, so that the copy is current."""
        return self._in_sync == self._namespaces

    async def run(self) -> None:
        """Follow the cluster until cancelled. Failed calls are logged and tried again."""
        async with asyncio.TaskGroup() as group:
            for namespace in self._namespaces:
                group.create_task(self._follow(namespace))

    async def _follow(self, namespace: str) -> None:
        back_off_seconds, logged_cause = _FIRST_BACK_OFF_SECONDS, None
        while True:
            try:
                version = await self._list(namespace)
                self._in_sync.add(namespace)
                while version := await self._watch(namespace, version):
                    back_off_seconds, logged_cause = _FIRST_BACK_OFF_SECONDS, None
            except (ApiError, *UNREACHABLE, OSError, ValueError) as error:
                self._in_sync.discard(namespace)
                if (cause := cause_of(error)) != logged_cause:
                    path = self._kind.path(namespace)
                    log.warning("Cannot follow %s, so its last known state is used: %s", path, cause)
                    logged_cause = cause
            await asyncio.sleep(back_off_seconds * random.uniform(0.5, 1))
            back_off_seconds = min(2 * back_off_seconds, _LONGEST_BACK_OFF_SECONDS)

    async def _list(self, namespace: str) -> str:
        """Replace the copy of one namespace, and return the resource version to watch from."""
        objects: dict[ServiceKey, T] = {}
        async for page in self._kube.pages(self._kind, namespace, self._selectors, size=_PAGE_OBJECTS):
            objects |= {_key(item): self._read(item) for item in page.get("items") or []}
        self._objects[namespace] = objects
        self._publish_all()
        return str(page["metadata"]["resourceVersion"])

    async def _watch(self, namespace: str, version: str) -> str:
        """Apply one watch's events, and return the version to go on from. An empty one means: list again."""
        async with aclosing(self._kube.watch(self._kind, namespace, version, **self._selectors)) as events:
            async for change, resource in events:
                if change == "ERROR":  # Most often, the server no longer has our version.
                    return ""
                version = resource["metadata"]["resourceVersion"]
                if change != "BOOKMARK":
                    self._apply(self._objects[namespace], change, resource)
        return version

    def _apply(self, objects: dict[ServiceKey, T], change: str, resource: Json) -> None:
        key = _key(resource)
        if change == "DELETED":
            objects.pop(key, None)
        elif (kept := self._read(resource)) != objects.get(key):
            objects[key] = kept
        else:
            return
        self._publish_all()

    def _publish_all(self) -> None:
        if len(self._objects) == len(self._namespaces):
            self._publish({key: kept for objects in self._objects.values() for key, kept in objects.items()})


def _key(resource: Json) -> ServiceKey:
    return ServiceKey(resource["metadata"]["namespace"], resource["metadata"]["name"])
