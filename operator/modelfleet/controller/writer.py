"""Makes a decision's writes, and keeps the cache abreast of them."""

import logging
from collections.abc import Callable
from dataclasses import asdict

from modelfleet.api import kinds
from modelfleet.api.base import Json
from modelfleet.api.identity import API_VERSION, KIND
from modelfleet.api.names import child_name
from modelfleet.api.status import Status
from modelfleet.controller.cache import ObjectCache
from modelfleet.decide.problems import Problem
from modelfleet.decide.snapshot import Snapshot, is_owned_by
from modelfleet.decide.status import Event
from modelfleet.decide.writes import Apply, Delete, Merge, Write
from modelfleet.kube.client import ApiError, Kube

_EVENT_CHARACTERS = 1024
# No object has this version, so an apply that names it can create one and can never change one.
_NO_SUCH_VERSION = "1"

log = logging.getLogger(__name__)


class NotLeading(Exception):
    """The Lease has not been renewed in time, so another replica may be acting."""


class _NameTaken(Exception):
    pass


class Writer:
    def __init__(self, kube: Kube, cache: ObjectCache, is_leading: Callable[[], bool]) -> None:
        self._any_kube = kube
        self._cache = cache
        self._is_leading = is_leading

    async def carry_out(self, snapshot: Snapshot, writes: list[Write]) -> tuple[bool, Problem | None]:
        """Whether anything changed, and a refusal that trying again would not mend."""
        has_changed, refusal = False, None
        for write in writes:
            try:
                has_changed |= await self._write(snapshot, write)
                continue
            except _NameTaken as error:
                refusal = Problem("NameConflict", str(error))
            except ApiError as error:
                if write.kind == kinds.PODS:
                    continue  # A deletion cost is only a hint, and its pod may be gone.
                if not isinstance(write, Apply) or not error.is_refusal:
                    raise
                refusal = Problem("Rejected", f"The API server refused the {write.body['kind']}: {error}")
            # What is running still gets its other writes.
            if isinstance(write, Apply) and write.is_vital:
                break
        return has_changed, refusal

    async def publish(self, snapshot: Snapshot, status: Status, events: list[Event]) -> None:
        if (body := status.to_json()) != snapshot.status.to_json():
            kind = kinds.INFERENCE_SERVICES
            self._cache.put(kind, await self._kube.replace_status(kind, snapshot.resource["metadata"], body))
        for event in events:
            await self._post(snapshot, event)

    @property
    def _kube(self) -> Kube:
        if not self._is_leading():
            raise NotLeading
        return self._any_kube

    async def _write(self, snapshot: Snapshot, write: Write) -> bool:
        owner = snapshot.owner
        match write:
            case Apply(kind, body):
                written = await self._apply(snapshot, write)
                log.info(
                    "%s/%s: applied %s/%s", owner.namespace, owner.name, kind.plural, body["metadata"]["name"]
                )
                return self._cache.put(kind, written)
            case Merge(kind, name, patch):
                return self._cache.put(kind, await self._kube.merge(kind, owner.namespace, name, patch))
            case Delete(kind, meta):
                await self._kube.delete(kind, meta)
                log.info("%s/%s: deleted %s/%s", owner.namespace, owner.name, kind.plural, meta["name"])
                return self._cache.drop(kind, meta)

    async def _apply(self, snapshot: Snapshot, write: Apply) -> Json:
        """Only ever to a new object or to one of ours."""
        meta = write.body["metadata"]

        async def apply_if(**precondition: str) -> Json:
            return await self._kube.apply(write.kind, write.body | {"metadata": meta | precondition})

        if write.uid:
            return await apply_if(uid=write.uid)
        try:
            return await apply_if(resourceVersion=_NO_SUCH_VERSION)
        except ApiError as error:
            live = error.status == 409 and await self._kube.get(write.kind, meta["namespace"], meta["name"])
            if not live:
                raise
        # Ours after all if its label was taken off, which hides it from the watches.
        if is_owned_by(live, snapshot.owner.uid):
            return await apply_if(uid=live["metadata"]["uid"])
        raise _NameTaken(
            f"{write.body['kind']} {meta['name']} exists and is not this InferenceService's. "
            "Delete it, or give the InferenceService another name."
        )

    async def _post(self, snapshot: Snapshot, event: Event) -> None:
        owner, at = snapshot.owner, snapshot.timestamp
        log.info("%s/%s: %s: %s", owner.namespace, owner.name, event.reason, event.message)
        body = {
            "metadata": {"namespace": owner.namespace, "generateName": child_name(owner.name, "event-")},
            "involvedObject": {"apiVersion": API_VERSION, "kind": KIND, **asdict(owner)},
            "type": event.type,
            "reason": event.reason,
            "message": event.message[:_EVENT_CHARACTERS],
            "source": {"component": "modelfleet"},
            "firstTimestamp": at,
            "lastTimestamp": at,
            "count": 1,
        }
        try:
            await self._kube.create(kinds.EVENTS, body)
        except ApiError as error:
            log.warning("%s/%s: the Event was refused: %s", owner.namespace, owner.name, error)
