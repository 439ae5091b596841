"""Reads the nodes, pods and quotas that planning needs."""

import asyncio
import time
from collections.abc import Sequence

from modelfleet.api import kinds
from modelfleet.api.base import Json
from modelfleet.api.identity import Owner
from modelfleet.api.names import SERVICE_LABEL, label_value
from modelfleet.decide.snapshot import ClusterCapacity
from modelfleet.hardware.nodes import GPU_RESOURCE
from modelfleet.kube.client import Kube

_REUSE_FACTOR = 20
_LONGEST_REUSE_SECONDS = 15


class CapacityReader:
    """Reads the cluster's capacity. One reading is shared for 20 times as long as it took, up to 15 s."""

    def __init__(self, kube: Kube, namespaces: Sequence[str] = ()) -> None:
        self._kube = kube
        self._namespaces = namespaces
        self._lock = asyncio.Lock()
        self._nodes: list[Json] = []
        self._pods: list[Json] = []
        self._expires_at = 0.0
        self._is_outdated = False

    def forget(self) -> None:
        self._is_outdated = True

    async def read(self, owner: Owner) -> ClusterCapacity:
        async with self._lock:
            if self._is_outdated or time.monotonic() >= self._expires_at:
                await self._refresh()
        own = {"namespace": owner.namespace, "service": label_value(owner.name)}
        pods = [pod for pod in self._pods if pod["metadata"] != own]
        return ClusterCapacity(self._nodes, pods, await self._kube.list(kinds.QUOTAS, owner.namespace))

    async def _refresh(self) -> None:
        started, self._expires_at, self._is_outdated = time.monotonic(), 0, False
        placed = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
        self._pods = [
            _requests_of(pod)
            async for pod in self._kube.each_in(kinds.PODS, self._namespaces, fieldSelector=placed)
            if _takes_gpus(pod)
        ]
        self._nodes = [node_summary(node) async for node in self._kube.each(kinds.NODES)]
        now = time.monotonic()
        self._expires_at = now + min(_REUSE_FACTOR * (now - started), _LONGEST_REUSE_SECONDS)


def _takes_gpus(pod: Json) -> bool:
    containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    return any(
        GPU_RESOURCE.fullmatch(n) for c in containers for n in c.get("resources", {}).get("limits", {})
    )


def _requests_of(pod: Json) -> Json:
    """Keep only a pod's requests, since a large cluster's whole pods would not fit the operator's memory."""
    containers = {
        group: [
            {key: container[key] for key in ("resources", "restartPolicy") if key in container}
            for container in pod["spec"].get(group, [])
        ]
        for group in ("containers", "initContainers")
    }
    meta = pod["metadata"]
    return {
        "metadata": {"namespace": meta["namespace"], "service": meta.get("labels", {}).get(SERVICE_LABEL)},
        "spec": {"nodeName": pod["spec"].get("nodeName"), **containers},
    }


def node_summary(node: Json) -> Json:
    """Keep only what the planner reads of a node."""
    return {
        "metadata": {key: node["metadata"].get(key) for key in ("name", "labels")},
        "spec": node.get("spec"),
        "status": {key: node.get("status", {}).get(key) for key in ("allocatable", "capacity")},
    }
