"""Observe, decide, act."""

import logging
from dataclasses import replace

from modelfleet.api.identity import API_VERSION, KIND, ServiceKey
from modelfleet.api.status import Status
from modelfleet.controller import kinds
from modelfleet.controller.decide import RECHECK_SECONDS, Outcome, decide
from modelfleet.controller.kube import ApiError, Kube
from modelfleet.controller.monitor import Monitor
from modelfleet.controller.observe import Fingerprint, observe, read_capacity
from modelfleet.controller.seen import Seen
from modelfleet.controller.status import Event, events_between, with_trouble
from modelfleet.controller.target import CapacityNeeded
from modelfleet.controller.trouble import Trouble
from modelfleet.controller.writes import Apply, Delete, Merge, Write
from modelfleet.manifests.names import child_name
from modelfleet.settings import Settings

_EVENT_CHARACTERS = 1024

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(self, kube: Kube, monitor: Monitor, settings: Settings) -> None:
        self._kube = kube
        self._monitor = monitor
        self._settings = settings
        self.fingerprints: dict[ServiceKey, Fingerprint] = {}
        """What each service's objects were when it was last reconciled."""
        self.waiting_for_nodes: set[ServiceKey] = set()

    async def reconcile(self, key: ServiceKey) -> float | None:
        observed = await observe(self._kube, key)
        if observed is None:
            self._monitor.follow(key, None)
            self.fingerprints.pop(key, None)
            self.waiting_for_nodes.discard(key)
            return None
        seen, fingerprint = observed
        outcome = await self._decide(key, seen)
        if refusal := await self._carry_out(key, outcome.writes):
            status = with_trouble(seen, outcome.status, refusal)
            outcome = replace(outcome, status=status, recheck_seconds=RECHECK_SECONDS)
        await self._publish(seen, outcome.status)
        self._monitor.follow(key, outcome.watch)
        self.fingerprints[key] = fingerprint
        if not outcome.waits_for_nodes:
            self.waiting_for_nodes.discard(key)
        return outcome.recheck_seconds

    async def _decide(self, key: ServiceKey, seen: Seen) -> Outcome:
        readings = self._monitor.readings(key, seen.owner.uid)
        seen = replace(seen, history=readings.history, kv_cache_tokens=readings.kv_cache_tokens)
        try:
            return self._decide_or_stall(key, seen)
        except CapacityNeeded:
            # Before the read, so that a node which arrives during it still wakes this service.
            self.waiting_for_nodes.add(key)
            return self._decide_or_stall(
                key, replace(seen, capacity=await read_capacity(self._kube, seen.owner))
            )

    def _decide_or_stall(self, key: ServiceKey, seen: Seen) -> Outcome:
        try:
            return decide(seen, self._settings)
        except CapacityNeeded:
            raise
        except Exception as error:
            log.exception("%s: deciding failed", key)
            message = (
                f"The operator failed with {type(error).__name__} and changed nothing. Its log has more."
            )
            return Outcome(
                with_trouble(seen, seen.status, Trouble("OperatorError", message)),
                recheck_seconds=RECHECK_SECONDS,
            )

    async def _carry_out(self, key: ServiceKey, writes: list[Write]) -> Trouble | None:
        """Returns a refusal that trying again would not mend. What is running still gets its writes."""
        refusal = None
        for write in writes:
            try:
                await self._write(key, write)
            except ApiError as error:
                if write.kind == kinds.PODS and isinstance(write, Merge):
                    continue  # A deletion cost is only a hint, and its pod may be gone.
                if not isinstance(write, Apply) or not error.is_refusal:
                    raise
                refusal = Trouble("Rejected", f"The API server refused the {write.body['kind']}: {error}")
                if write.kind == kinds.REVISIONS:
                    break  # Nothing may run that could not be replayed.
        return refusal

    async def _write(self, key: ServiceKey, write: Write) -> None:
        match write:
            case Apply(kind, body):
                await self._kube.apply(kind, body)
                log.info("%s: applied %s/%s", key, kind.plural, body["metadata"]["name"])
            case Merge(kind, name, patch):
                await self._kube.merge(kind, key.namespace, name, patch)
            case Delete(kind, meta):
                await self._kube.delete(kind, meta)
                log.info("%s: deleted %s/%s", key, kind.plural, meta["name"])

    async def _publish(self, seen: Seen, status: Status) -> None:
        if status.to_json() == seen.status.to_json():
            return
        await self._kube.replace_status(kinds.INFERENCE_SERVICES, seen.resource["metadata"], status.to_json())
        for event in events_between(seen.status, status):
            await self._post(seen, event)

    async def _post(self, seen: Seen, event: Event) -> None:
        owner, at = seen.owner, seen.timestamp
        log.info("%s/%s: %s: %s", owner.namespace, owner.name, event.reason, event.message)
        body = {
            "metadata": {"namespace": owner.namespace, "generateName": child_name(owner.name, "event-")},
            "involvedObject": {
                "apiVersion": API_VERSION,
                "kind": KIND,
                "namespace": owner.namespace,
                "name": owner.name,
                "uid": owner.uid,
            },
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
