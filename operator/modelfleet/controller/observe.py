"""Gathers a service and its children, from the cache or from the API server."""

import asyncio
from datetime import UTC, datetime

from modelfleet.api import kinds
from modelfleet.api.base import Json
from modelfleet.api.identity import ServiceKey
from modelfleet.api.names import SERVICE_LABEL, label_value, service_name
from modelfleet.controller.cache import Found, ObjectCache
from modelfleet.decide.snapshot import Snapshot, is_owned_by
from modelfleet.kube.client import Kube


async def observe(kube: Kube, cache: ObjectCache, key: ServiceKey) -> Snapshot | None:
    """None for a service that is gone or going: the garbage collector removes its children."""
    if key in cache.doubted:
        before = cache.versions(key)
        cache.correct(key, before, await _read(kube, key))
        cache.doubted.discard(key)
    found = cache.objects(key)
    resource = next(iter(found[kinds.INFERENCE_SERVICES]), None)
    if resource is None or "deletionTimestamp" in resource["metadata"]:
        return None

    def owned(kind: kinds.Kind) -> dict[str, Json]:
        uid = resource["metadata"]["uid"]
        return {item["metadata"]["name"]: item for item in found[kind] if is_owned_by(item, uid)}

    name = service_name(key.name)
    return Snapshot(
        resource=resource,
        now=datetime.now(UTC),
        stored_revisions=owned(kinds.REVISIONS),
        deployments=owned(kinds.DEPLOYMENTS),
        jobs=owned(kinds.JOBS),
        budgets=owned(kinds.BUDGETS),
        policies=owned(kinds.POLICIES),
        pods=found[kinds.PODS],
        # The watches bring only Services with our label, and another's may have the name.
        service=owned(kinds.SERVICES).get(name) or await kube.get(kinds.SERVICES, key.namespace, name),
    )


async def _read(kube: Kube, key: ServiceKey) -> Found:
    selector = f"{SERVICE_LABEL}={label_value(key.name)}"
    resource = await kube.get(kinds.INFERENCE_SERVICES, *key)
    lists = await asyncio.gather(
        *(kube.list(k, key.namespace, labelSelector=selector) for k in kinds.CHILDREN)
    )
    children = dict(zip(kinds.CHILDREN, lists, strict=True))
    return children | {kinds.INFERENCE_SERVICES: [resource] if resource else []}
