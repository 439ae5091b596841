"""The little that the gateway keeps of an InferenceService and of an EndpointSlice."""

from dataclasses import dataclass
from datetime import datetime

from modelfleet.api.base import Json


@dataclass(frozen=True, slots=True)
class ServiceFacts:
    created: int = 0
    state: str = "unknown"
    # The defaults serve only while a service has pods and its status has no plan.
    max_num_seqs: int = 256
    kv_cache_tokens: int = 100_000
    max_model_len: int | None = None
    is_stopped: bool = False
    """`spec.replicas` is 0, so a held request wakes nothing."""
    cannot_start: bool = False
    """It has never been planned, and won't be until someone mends it."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    name: str
    host: str
    port: int
    is_ready: bool = True


@dataclass(frozen=True, slots=True)
class Slice:
    service: str
    """The name of the Kubernetes Service."""
    endpoints: tuple[Endpoint, ...]


def read_service(resource: Json) -> ServiceFacts:
    meta, status, defaults = resource["metadata"], resource.get("status") or {}, ServiceFacts()
    plan = status.get("plan") or {}
    cache_tokens = (status.get("measured") or {}).get("kvCacheTokens") or plan.get("kvCacheTokens")
    is_current = status.get("observedGeneration") == meta.get("generation")
    is_stalled = any((c["type"], c["status"]) == ("Stalled", "True") for c in status.get("conditions") or [])
    return ServiceFacts(
        created=int(datetime.fromisoformat(meta["creationTimestamp"]).timestamp()),
        state=status.get("state") or defaults.state,
        max_num_seqs=plan.get("maxNumSeqs") or defaults.max_num_seqs,
        kv_cache_tokens=cache_tokens or defaults.kv_cache_tokens,
        max_model_len=plan.get("maxModelLen"),
        is_stopped=(resource.get("spec") or {}).get("replicas") == 0,
        cannot_start=is_current and is_stalled and not plan,
    )


def read_slice(resource: Json) -> Slice:
    service = (resource["metadata"].get("labels") or {}).get("kubernetes.io/service-name", "")
    port = next((p.get("port") for p in resource.get("ports") or [] if p.get("name") == "http"), None)
    if port is None or resource["addressType"] == "FQDN":
        return Slice(service, ())
    endpoints = (
        Endpoint(
            name=(endpoint.get("targetRef") or {}).get("name") or endpoint["addresses"][0],
            host=endpoint["addresses"][0],
            port=port,
            is_ready=(endpoint.get("conditions") or {}).get("ready") is not False,
        )
        for endpoint in resource.get("endpoints") or []
    )
    return Slice(service, tuple(endpoints))
