"""Whose turn it is to take a newer engine image, when the fleet updates one service at a time."""

from collections.abc import Iterable
from enum import Enum, auto

from modelfleet.api.identity import ServiceKey


class Update(Enum):
    DUE = auto()
    UNDER_WAY = auto()
    """The update is rolling out or was undone. It holds up the rest, so that a bad image goes no further."""


class Turns:
    """Gives one service at a time its turn. A restarted operator rebuilds it from the services' revisions."""

    def __init__(self, services: Iterable[ServiceKey]) -> None:
        self._unheard = set(services)
        self._services: dict[Update, set[ServiceKey]] = {update: set() for update in Update}
        self.current: ServiceKey | None = None

    def record(self, key: ServiceKey, update: Update | None) -> ServiceKey | None:
        """Note where a service stands, and return the service whose turn has now come, if any."""
        self._unheard.discard(key)
        for services in self._services.values():
            services.discard(key)
        if update:
            self._services[update].add(key)
        if self.current == key and update != Update.DUE:
            self.current = None
        if self.current or self._unheard or self._services[Update.UNDER_WAY]:
            return None
        self.current = min(self._services[Update.DUE], default=None)
        return self.current
