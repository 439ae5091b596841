"""Reads a service and its children. Always from the API server, so no decision rests on a stale cache."""

import asyncio
from collections.abc import Iterable
from datetime import UTC, datetime

from modelfleet.api.base import Json
from modelfleet.api.identity import Owner, ServiceKey
from modelfleet.controller import kinds
from modelfleet.controller.kube import Kube
from modelfleet.controller.seen import Capacity, Seen
from modelfleet.manifests.names import SERVICE_LABEL, label_value, service_name

Fingerprint = frozenset[tuple[str, str]]


def fingerprint(objects: Iterable[Json]) -> Fingerprint:
    return frozenset((item["metadata"]["uid"], item["metadata"]["resourceVersion"]) for item in objects)


async def observe(kube: Kube, key: ServiceKey) -> tuple[Seen, Fingerprint] | None:
    """None for a service that is gone or going: the garbage collector removes its children."""
    resource = await kube.get(kinds.INFERENCE_SERVICES, *key)
    if resource is None or "deletionTimestamp" in resource["metadata"]:
        return None
    selector = f"{SERVICE_LABEL}={label_value(key.name)}"
    lists = await asyncio.gather(
        *(kube.list(k, key.namespace, labelSelector=selector) for k in kinds.CHILDREN)
    )
    found = dict(zip(kinds.CHILDREN, lists, strict=True))

    def owned(kind: kinds.Kind) -> dict[str, Json]:
        uid = resource["metadata"]["uid"]
        return {
            item["metadata"]["name"]: item
            for item in found[kind]
            if any(owner["uid"] == uid for owner in item["metadata"].get("ownerReferences", []))
        }

    name = service_name(key.name)
    seen = Seen(
        resource=resource,
        now=datetime.now(UTC),
        stored_revisions=owned(kinds.REVISIONS),
        deployments=owned(kinds.DEPLOYMENTS),
        jobs=owned(kinds.JOBS),
        pods=found[kinds.PODS],
        service=owned(kinds.SERVICES).get(name) or await kube.get(kinds.SERVICES, key.namespace, name),
    )
    return seen, fingerprint([resource, *(item for items in lists for item in items)])


async def read_capacity(kube: Kube, owner: Owner) -> Capacity:
    unfinished = "status.phase!=Succeeded,status.phase!=Failed"
    pods = [
        _requests_of(pod)
        async for pod in kube.each(kinds.PODS, fieldSelector=unfinished)
        if (pod["metadata"]["namespace"], pod["metadata"].get("labels", {}).get(SERVICE_LABEL))
        != (owner.namespace, label_value(owner.name))
    ]
    return Capacity(await kube.list(kinds.NODES), pods, await kube.list(kinds.QUOTAS, owner.namespace))


def _requests_of(pod: Json) -> Json:
    """A large cluster's whole pods would not fit the operator's memory."""
    containers = {
        group: [
            {key: container[key] for key in ("resources", "restartPolicy") if key in container}
            for container in pod["spec"].get(group, [])
        ]
        for group in ("containers", "initContainers")
    }
    return {
        "metadata": {"namespace": pod["metadata"]["namespace"]},
        "spec": {"nodeName": pod["spec"].get("nodeName"), **containers},
    }
