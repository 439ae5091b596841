"""Observe, decide, act."""

import logging
from collections.abc import Callable
from dataclasses import replace

from modelfleet.api.identity import ServiceKey
from modelfleet.api.settings import Settings
from modelfleet.controller.cache import ObjectCache
from modelfleet.controller.capacity import CapacityReader
from modelfleet.controller.monitor import Monitor
from modelfleet.controller.observe import observe
from modelfleet.controller.writer import Writer
from modelfleet.decide.problems import Problem
from modelfleet.decide.service import RECHECK_SECONDS, Decision, decide
from modelfleet.decide.snapshot import Snapshot
from modelfleet.decide.status import events_between, with_problem
from modelfleet.decide.target import CapacityNeeded
from modelfleet.decide.writes import stops_pods
from modelfleet.kube.client import ApiError, Kube
from modelfleet.rollout.turns import Turns, Update

_STALE_STATUSES = (404, 409, 422)

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self,
        kube: Kube,
        cache: ObjectCache,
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
        snapshot = await observe(self._kube, self._cache, key)
        if snapshot is None:
            self._monitor.follow(key, None)
            self._waiting_for_nodes.discard(key)
            self._pass_turn(key, None)
            return None
        outcome = await self._decide(key, snapshot)
        if not is_read_directly and stops_pods(snapshot, outcome.writes):
            # A missed event may delay the service, but must never cost it a replica.
            self._cache.doubted.add(key)
            return await self._reconcile(key)

        has_changed, refusal = await self._writer.carry_out(snapshot, outcome.writes)
        if refusal:
            status = with_problem(snapshot, outcome.status, refusal)
            outcome = replace(outcome, status=status, recheck_seconds=RECHECK_SECONDS)
        events = events_between(snapshot.status, outcome.status) + outcome.events
        await self._writer.publish(snapshot, outcome.status, events)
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

    async def _decide(self, key: ServiceKey, snapshot: Snapshot) -> Decision:
        readings = self._monitor.readings(key, snapshot.owner.uid)
        snapshot = replace(snapshot, history=readings.history, kv_cache_tokens=readings.kv_cache_tokens)
        snapshot = replace(snapshot, may_update=self._turns.current == key)
        try:
            return self._decide_or_stall(key, snapshot)
        except CapacityNeeded:
            # Before the read, so that a node which arrives during it still wakes this service.
            self._waiting_for_nodes.add(key)
            return self._decide_or_stall(
                key, replace(snapshot, capacity=await self._capacity.read(snapshot.owner))
            )

    def _decide_or_stall(self, key: ServiceKey, snapshot: Snapshot) -> Decision:
        try:
            return decide(snapshot, self._settings)
        except CapacityNeeded:
            raise
        except Exception as error:
            log.exception("%s: deciding failed", key)
            message = (
                f"The operator failed with {type(error).__name__} and changed nothing. Its log has more."
            )
            return Decision(
                with_problem(snapshot, snapshot.status, Problem("OperatorError", message)),
                recheck_seconds=RECHECK_SECONDS,
            )
