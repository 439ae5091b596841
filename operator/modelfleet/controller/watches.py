"""Turns the cluster's changes into names on the work queue. An event only says where to look."""

import asyncio
import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import aiohttp
import kopf

from modelfleet.api.base import Json
from modelfleet.api.identity import ServiceKey
from modelfleet.controller import kinds
from modelfleet.controller.kube import ApiError, Kube
from modelfleet.controller.observe import fingerprint
from modelfleet.controller.queue import WorkQueue
from modelfleet.controller.reconciler import Reconciler
from modelfleet.manifests.names import NAME_ANNOTATION, SERVICE_LABEL, label_value

_RESYNC_SECONDS = 120

log = logging.getLogger(__name__)


def watch_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.peering.standalone = True
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.chunk_size = 500
    settings.networking.request_timeout = 30
    settings.networking.connect_timeout = 10
    for kind in kinds.CHILDREN:
        settings.watching.label_selectors[kind.group, kind.version, kind.plural] = SERVICE_LABEL
    return settings


def watch_handlers(queue: WorkQueue, reconciler: Reconciler) -> kopf.OperatorRegistry:
    """Only `on.event`: kopf's other handlers write annotations or finalizers on users' objects."""
    registry = kopf.OperatorRegistry()

    async def service_changed(meta: kopf.Meta, **_: Any) -> None:
        queue.add(ServiceKey(meta["namespace"], meta["name"]))

    async def child_changed(meta: kopf.Meta, **_: Any) -> None:
        queue.add(_owning_service(meta))

    async def node_changed(**_: Any) -> None:
        for key in reconciler.waiting_for_nodes:
            queue.add(key)

    kopf.on.login(registry=registry)(kopf.login_via_client)
    kopf.on.event(*kinds.INFERENCE_SERVICES, registry=registry)(service_changed)
    kopf.on.event(*kinds.NODES, registry=registry)(node_changed)
    for kind in kinds.CHILDREN:
        kopf.on.event(*kind, labels={SERVICE_LABEL: kopf.PRESENT}, registry=registry)(child_changed)
    return registry


async def keep_resyncing(kube: Kube, queue: WorkQueue, reconciler: Reconciler) -> None:
    while True:
        await asyncio.sleep(_RESYNC_SECONDS)
        try:
            await resync(kube, queue, reconciler)
        except (ApiError, aiohttp.ClientError, TimeoutError) as error:
            log.warning("the resync failed: %r", error)


async def resync(kube: Kube, queue: WorkQueue, reconciler: Reconciler) -> None:
    """Finds what the watches missed, with one list a kind however many services there are."""
    objects: dict[ServiceKey, list[Json]] = defaultdict(list)
    async for item in kube.each(kinds.INFERENCE_SERVICES, metadata_only=True):
        objects[ServiceKey(item["metadata"]["namespace"], item["metadata"]["name"])].append(item)
    for kind in kinds.CHILDREN:
        async for item in kube.each(kind, metadata_only=True, labelSelector=SERVICE_LABEL):
            if (key := _owning_service(item["metadata"])) in objects:
                objects[key].append(item)
    for key in objects.keys() | reconciler.fingerprints.keys():
        if fingerprint(objects[key]) != reconciler.fingerprints.get(key):
            queue.add(key)


def _owning_service(meta: Mapping[str, Any]) -> ServiceKey:
    label = meta["labels"][SERVICE_LABEL]
    name = meta.get("annotations", {}).get(NAME_ANNOTATION, label)
    # Anyone can write an annotation, and the name goes into a request's path.
    is_sound = label_value(name) == label and re.fullmatch(r"[a-z0-9][-a-z0-9.]*", name)
    return ServiceKey(meta["namespace"], name if is_sound else label or "-")
