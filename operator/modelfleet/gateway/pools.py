"""Every service's pool, kept in step with what the cluster last said."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from modelfleet.api.base import Json
from modelfleet.api.identity import ServiceKey
from modelfleet.api.names import service_name
from modelfleet.api.settings import GatewayQueue
from modelfleet.gateway.directory import Endpoint, ServiceFacts, Slice
from modelfleet.gateway.pool import Pool


class Pools:
    def __init__(self, queue: GatewayQueue) -> None:
        self.pools: dict[ServiceKey, Pool] = {}
        self.on_removal: Callable[[ServiceKey], None] = lambda key: None
        self._queue = queue
        self._services: Mapping[ServiceKey, ServiceFacts] | None = None
        self._slices: Mapping[ServiceKey, Slice] | None = None

    @property
    def is_known(self) -> bool:
        """Whether the cluster has been read at least once."""
        return self._services is not None and self._slices is not None

    def set_services(self, services: Mapping[ServiceKey, ServiceFacts]) -> None:
        self._services = services
        self._update()

    def set_slices(self, slices: Mapping[ServiceKey, Slice]) -> None:
        self._slices = slices
        self._update()

    def load(self) -> Json:
        """What the operator polls."""
        services = {
            str(key): {
                "held": len(pool.held),
                "heldTokens": sum(ticket.prompt.tokens for ticket in pool.held),
                "inFlight": pool.in_flight,
                "requestsTotal": pool.requests_total,
                "promptTokensTotal": pool.prompt_tokens_total,
            }
            for key, pool in self.pools.items()
            if pool.requests_total
        }
        return {"services": services}

    def _update(self) -> None:
        if self._services is None or self._slices is None:
            return
        endpoints: defaultdict[tuple[str, str], list[Endpoint]] = defaultdict(list)
        for key, found in self._slices.items():
            endpoints[key.namespace, found.service] += found.endpoints
        for key in self.pools.keys() - self._services.keys():
            self.pools.pop(key).close()
            self.on_removal(key)
        for key, facts in self._services.items():
            if key not in self.pools:
                self.pools[key] = Pool(key, facts, self._queue)
            self.pools[key].update(facts, endpoints[key.namespace, service_name(key.name)])
