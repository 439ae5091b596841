"""Follows the cluster. While the API server is away, what it last said stands."""

import asyncio
import json
import logging
import os
import random
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from modelfleet.api.base import Json
from modelfleet.api.identity import API_VERSION, PLURAL, ServiceKey
from modelfleet.api.names import SERVICE_LABEL
from modelfleet.gateway.directory import read_service, read_slice
from modelfleet.gateway.pools import Pools

T = TypeVar("T")

_PAGE_OBJECTS = 200
_REQUEST_SECONDS = 15
# Short, because a connection that died without a word is noticed only when its watch should have ended.
_WATCH_SECONDS = 45
_MOST_BACK_OFF_SECONDS = 5

log = logging.getLogger(__name__)


class _ApiRefusal(Exception):
    pass


@asynccontextmanager
async def log_in(kubeconfig: Path | None = None) -> AsyncIterator[ApiClient]:
    configuration = Configuration()
    if kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config(client_configuration=configuration)
    else:
        await config.load_kube_config(kubeconfig and str(kubeconfig), client_configuration=configuration)
    async with ApiClient(configuration) as client:
        client.user_agent = "modelfleet-gateway"
        yield client


@dataclass
class Watch(Generic[T]):
    client: ApiClient
    path: str
    selectors: dict[str, str]
    read: Callable[[Json], T]
    on_change: Callable[[], None]
    objects: dict[ServiceKey, T] | None = None
    is_in_sync: bool = False

    async def run(self) -> None:
        back_off_seconds, reported = 0.25, None
        while True:
            try:
                version = await self._list()
                self.is_in_sync = True
                while version := await self._follow(version):
                    back_off_seconds, reported = 0.25, None
            except (_ApiRefusal, aiohttp.ClientError, OSError, ValueError) as error:
                self.is_in_sync = False
                if (cause := str(error) or "timed out") != reported:
                    log.warning("Cannot follow %s, so routes stay as they are: %s", self.path, cause)
                    reported = cause
            await asyncio.sleep(back_off_seconds * random.uniform(0.5, 1))
            back_off_seconds = min(2 * back_off_seconds, _MOST_BACK_OFF_SECONDS)

    async def _list(self) -> str:
        objects: dict[ServiceKey, T] = {}
        query = {"limit": str(_PAGE_OBJECTS)}
        while True:
            async with await self._get(query, _REQUEST_SECONDS) as response:
                page = json.loads(await response.read())
            objects |= {_key(item): self.read(item) for item in page.get("items") or []}
            if not (token := page["metadata"].get("continue")):
                break
            query["continue"] = token
        self.objects = objects
        self.on_change()
        return str(page["metadata"]["resourceVersion"])

    async def _follow(self, version: str) -> str:
        """Returns the version to go on from, which is empty if the server has forgotten ours."""
        query = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_SECONDS),
        }
        async with await self._get(query, _WATCH_SECONDS + _REQUEST_SECONDS) as response:
            async for line in response.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    return ""
                version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self._apply(event["type"], event["object"])
        return version

    def _apply(self, change: str, resource: Json) -> None:
        assert self.objects is not None
        key, value = _key(resource), self.read(resource)
        if change == "DELETED":
            self.objects.pop(key, None)
        elif self.objects.get(key) == value:
            return
        else:
            self.objects[key] = value
        self.on_change()

    async def _get(self, query: dict[str, str], timeout_seconds: int) -> aiohttp.ClientResponse:
        request = await self.client.param_serialize(
            "GET",
            self.path,
            query_params=list((self.selectors | query).items()),
            header_params={"Accept": "application/json"},
            auth_settings=["BearerToken"],
        )
        reply = await self.client.call_api(*request, _request_timeout=timeout_seconds)
        response: aiohttp.ClientResponse = reply.response
        if response.status != 200:
            async with response:
                raise _ApiRefusal(f"{response.status} {(await response.text())[:400]}")
        return response


def watches(client: ApiClient, fleet: Pools, namespaces: Sequence[str]) -> list[Watch[Any]]:
    """Of the whole cluster, if no namespace is named."""
    scopes = [f"namespaces/{name}/" for name in sorted(set(namespaces))] or [""]
    services = [f"/apis/{API_VERSION}/{scope}{PLURAL}" for scope in scopes]
    slices = [f"/apis/discovery.k8s.io/v1/{scope}endpointslices" for scope in scopes]
    return [
        *_together(client, services, {}, read_service, fleet.set_services),
        # A slice has its Service's labels.
        *_together(client, slices, {"labelSelector": SERVICE_LABEL}, read_slice, fleet.set_slices),
    ]


def _together(
    client: ApiClient,
    paths: Sequence[str],
    selectors: dict[str, str],
    read: Callable[[Json], T],
    publish: Callable[[Mapping[ServiceKey, T]], None],
) -> list[Watch[T]]:
    def merge() -> None:
        lists = [watch.objects for watch in group if watch.objects is not None]
        if len(lists) == len(group):
            publish({key: value for objects in lists for key, value in objects.items()})

    group = [Watch(client, path, selectors, read, merge) for path in paths]
    return group


def _key(resource: Json) -> ServiceKey:
    return ServiceKey(resource["metadata"]["namespace"], resource["metadata"]["name"])
