"""Whose turn it is to take a newer engine image, when the fleet updates one service at a time."""

from collections.abc import Iterable
from enum import Enum, auto

from modelfleet.api.identity import ServiceKey


class Update(Enum):
    DUE = auto()
    UNDER_WAY = auto()
    """Or undone, which holds up the rest, so that a bad image stops at its first service."""


class Turns:
    """It keeps nothing that the services' own revisions do not tell a restarted operator again."""

    def __init__(self, services: Iterable[ServiceKey]) -> None:
        self._unheard = set(services)
        self._services: dict[Update, set[ServiceKey]] = {update: set() for update in Update}
        self.current: ServiceKey | None = None

    def record(self, key: ServiceKey, update: Update | None) -> ServiceKey | None:
        """Returns the service whose turn has come, if one's has."""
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
