"""Observe, decide, act."""

import logging
from collections.abc import Callable
from dataclasses import replace

from modelfleet.api.identity import ServiceKey
from modelfleet.controller.cache import Cache
from modelfleet.controller.capacity import CapacityReader
from modelfleet.controller.decide import RECHECK_SECONDS, Outcome, decide
from modelfleet.controller.kube import ApiError, Kube
from modelfleet.controller.monitor import Monitor
from modelfleet.controller.observe import observe
from modelfleet.controller.seen import Seen
from modelfleet.controller.status import events_between, with_trouble
from modelfleet.controller.target import CapacityNeeded
from modelfleet.controller.trouble import Trouble
from modelfleet.controller.writer import Writer
from modelfleet.controller.writes import stops_pods
from modelfleet.rollout.turns import Turns, Update
from modelfleet.settings import Settings

_STALE_STATUSES = (404, 409, 422)

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self,
        kube: Kube,
        cache: Cache,
        monitor: Monitor,
        settings: Settings,
        wake: Callable[[ServiceKey], None],
        is_leading: Callable[[], bool],
    ) -> None:
        """`cache` has been filled."""
        self._kube = kube
        self._cache = cache
        self._monitor = monitor
        self._settings = settings
        self._wake = wake
        self._writer = Writer(kube, cache, is_leading)
        self._capacity = CapacityReader(kube, settings.namespaces)
        self._turns = Turns(cache.services())
        self._waiting_for_nodes: set[ServiceKey] = set()

    def nodes_changed(self) -> None:
        self._capacity.forget()
        for key in self._waiting_for_nodes:
            self._wake(key)

    async def reconcile(self, key: ServiceKey) -> float | None:
        try:
            return await self._reconcile(key)
        except ApiError as error:
            if error.status in _STALE_STATUSES:
                self._cache.doubted.add(key)
            raise

    async def _reconcile(self, key: ServiceKey) -> float | None:
        is_read_directly = key in self._cache.doubted
        seen = await observe(self._kube, self._cache, key)
        if seen is None:
            self._monitor.follow(key, None)
            self._waiting_for_nodes.discard(key)
            self._pass_turn(key, None)
            return None
        outcome = await self._decide(key, seen)
        if not is_read_directly and stops_pods(seen, outcome.writes):
            # A missed event may delay the service, but must never cost it a replica.
            self._cache.doubted.add(key)
            return await self._reconcile(key)

        has_changed, refusal = await self._writer.carry_out(seen, outcome.writes)
        if refusal:
            status = with_trouble(seen, outcome.status, refusal)
            outcome = replace(outcome, status=status, recheck_seconds=RECHECK_SECONDS)
        events = events_between(seen.status, outcome.status) + outcome.events
        await self._writer.publish(seen, outcome.status, events)
        self._monitor.follow(key, outcome.watch)
        self._pass_turn(key, outcome.update)
        if not outcome.waits_for_nodes:
            self._waiting_for_nodes.discard(key)
        # The watches will not announce what the cache already has.
        return 0 if has_changed else outcome.recheck_seconds

    def _pass_turn(self, key: ServiceKey, update: Update | None) -> None:
        if following := self._turns.record(key, update):
            log.info("%s: taking the chart's engine image", following)
            self._wake(following)

    async def _decide(self, key: ServiceKey, seen: Seen) -> Outcome:
        readings = self._monitor.readings(key, seen.owner.uid)
        seen = replace(seen, history=readings.history, kv_cache_tokens=readings.kv_cache_tokens)
        seen = replace(seen, may_update=self._turns.current == key)
        try:
            return self._decide_or_stall(key, seen)
        except CapacityNeeded:
            # Before the read, so that a node which arrives during it still wakes this service.
            self._waiting_for_nodes.add(key)
            return self._decide_or_stall(key, replace(seen, capacity=await self._capacity.read(seen.owner)))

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
