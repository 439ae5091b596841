"""The one door to the API server. Objects are plain dicts, and every call has a deadline."""

import json
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from modelfleet.api.base import Json
from modelfleet.api.kinds import Kind

UNREACHABLE = (aiohttp.ClientError, TimeoutError)

_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT_SECONDS = 30
_PAGE_OBJECTS = 500
_MANAGER = "modelfleet"
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the object was at fault. Apply answers 500 to a field that it cannot place."""
        return self.status in (400, 403, 413, 422) or "failed to create typed patch object" in str(self)


class Kube:
    def __init__(self, client: ApiClient) -> None:
        self._client = client

    async def get(self, kind: Kind, namespace: str, name: str) -> Json | None:
        try:
            return await self._call("GET", kind.path(namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def each(
        self, kind: Kind, namespace: str | None = None, *, metadata_only: bool = False, **selectors: str
    ) -> AsyncIterator[Json]:
        query = selectors | {"limit": str(_PAGE_OBJECTS)}
        accept = _METADATA_ONLY if metadata_only else "application/json"
        while True:
            page = await self._call("GET", kind.path(namespace), query, accept=accept)
            for item in page.get("items") or []:
                yield item
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def each_in(
        self, kind: Kind, namespaces: Sequence[str], *, metadata_only: bool = False, **selectors: str
    ) -> AsyncIterator[Json]:
        """With no namespaces, in all of them."""
        for namespace in namespaces or [""]:
            async for item in self.each(kind, namespace, metadata_only=metadata_only, **selectors):
                yield item

    async def list(self, kind: Kind, namespace: str | None = None, **selectors: str) -> list[Json]:
        return [item async for item in self.each(kind, namespace, metadata_only=False, **selectors)]

    async def create(self, kind: Kind, body: Json) -> None:
        await self._call("POST", kind.path(body["metadata"]["namespace"]), body=body)

    async def apply(self, kind: Kind, body: Json) -> Json:
        path = kind.path(body["metadata"]["namespace"], body["metadata"]["name"])
        query = {"fieldManager": _MANAGER, "force": "true"}
        return await self._call("PATCH", path, query, body, "application/apply-patch+yaml")

    async def merge(self, kind: Kind, namespace: str, name: str, patch: Json) -> Json:
        query = {"fieldManager": _MANAGER}
        return await self._call(
            "PATCH", kind.path(namespace, name), query, patch, "application/merge-patch+json"
        )

    async def replace_status(self, kind: Kind, meta: Json, status: Json) -> Json:
        """Refused if the object has been deleted and made again under the same name."""
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": meta["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        path = f"{kind.path(meta['namespace'], meta['name'])}/status"
        return await self._call(
            "PATCH", path, {"fieldManager": _MANAGER}, patch, "application/json-patch+json"
        )

    async def delete(self, kind: Kind, meta: Json) -> None:
        options = {"preconditions": {"uid": meta["uid"]}, "propagationPolicy": "Background"}
        try:
            await self._call("DELETE", kind.path(meta["namespace"], meta["name"]), body=options)
        except ApiError as error:
            if error.status != 404:
                raise

    @asynccontextmanager
    async def websocket(
        self, path: str, query: dict[str, str], protocol: str
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        _, url, headers, *_ = await self._client.param_serialize(
            "GET", path, query_params=list(query.items()), auth_settings=["BearerToken"]
        )
        settings = self._client.configuration
        # Its own session, as the client's holds only a few connections at once.
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS), trust_env=True) as session,
            session.ws_connect(
                url,
                protocols=[protocol],
                headers=headers,
                ssl=self._client.rest_client.ssl_context,
                server_hostname=settings.tls_server_name,
                proxy=settings.proxy,
            ) as socket,
        ):
            yield socket

    async def _call(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Any = None,
        content_type: str = "application/json",
        accept: str = "application/json",
    ) -> Json:
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": accept, "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = await self._client.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
        data = await response.response.read()
        if response.status >= 400:
            raise ApiError(response.status, _message_of(data))
        result: Json = json.loads(data)
        return result


def _message_of(failure: bytes) -> str:
    try:
        return str(json.loads(failure)["message"])
    except (ValueError, KeyError, TypeError):
        return failure[:200].decode(errors="replace")


def is_in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def own_namespace() -> str:
    """The pod's, or else the kubeconfig's."""
    if is_in_pod():
        return _NAMESPACE_FILE.read_text().strip()
    return str(config.list_kube_config_contexts()[1]["context"].get("namespace") or "default")


@asynccontextmanager
async def connect(kubeconfig: Path | None = None) -> AsyncIterator[Kube]:
    """Logs in as the pod's service account, or else through the kubeconfig."""
    configuration = Configuration()
    if kubeconfig is None and is_in_pod():
        config.load_incluster_config(client_configuration=configuration)
    else:
        await config.load_kube_config(kubeconfig and str(kubeconfig), client_configuration=configuration)
    async with ApiClient(configuration) as client:
        client.user_agent = _MANAGER
        yield Kube(client)
