"""Call the API server over HTTPS. A poll costs a few milliseconds this way, and tens through kubectl."""

import base64
import functools
import json
import ssl
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import urllib3
import yaml

from e2e.cluster.host import ClusterError

_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


@dataclass(frozen=True)
class ApiResource:
    root: str  # Such as /apis/apps/v1.
    plural: str
    is_namespaced: bool

    def path(self, namespace: str | None, name: str = "") -> str:
        scope = f"/namespaces/{namespace}" if namespace and self.is_namespaced else ""
        return f"{self.root}{scope}/{self.plural}/{name}".removesuffix("/")


class AdminApi:
    """The API server of a kubeconfig that holds one cluster, and one user with an embedded certificate."""

    def __init__(self, kubeconfig: dict[str, Any]) -> None:
        cluster, user = kubeconfig["clusters"][0]["cluster"], kubeconfig["users"][0]["user"]
        authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
        tls = ssl.create_default_context(cadata=authority)
        with tempfile.NamedTemporaryFile() as login:  # `ssl` reads a key only from a file.
            for part in ("client-certificate-data", "client-key-data"):
                login.write(base64.b64decode(user[part]))
            login.flush()
            tls.load_cert_chain(login.name)
        self._server = cluster["server"]
        self._connections = urllib3.PoolManager(ssl_context=tls, maxsize=4, timeout=60, retries=False)
        self._resources: dict[str, ApiResource] = {}

    def call(
        self, method: str, path: str, body: object = None, media: str = "application/json", **query: str
    ) -> str:
        """Return the response's text. `media` is the body's type, or with no body the type to accept."""
        try:
            response = self._connections.request(
                method,
                f"{self._server}{path}?{urlencode(query)}",
                body=None if body is None else json.dumps(body),
                headers={"Accept" if body is None else "Content-Type": media},
            )
        except urllib3.exceptions.HTTPError as error:
            raise ClusterError(f"{method} {path} failed: {error}") from None
        text = response.data.decode()
        if response.status >= 300:
            is_status = response.headers.get("Content-Type") == "application/json"
            cause = json.loads(text).get("message", text) if is_status else text
            raise ClusterError(f"{method} {path} failed: {cause}")
        return text

    def resource(self, word: str) -> ApiResource:
        """Find a resource by its plural, its singular or a short name, as kubectl does."""
        if word not in self._resources:
            for name, resource in self._discover():
                self._resources.setdefault(name, resource)
        if word not in self._resources:
            raise ClusterError(f"The API server has no resource named {word}")
        return self._resources[word]

    def _discover(self) -> Iterator[tuple[str, ApiResource]]:
        """Yield every name of every resource, with the core group and each preferred version first."""
        for prefix in ("/api", "/apis"):
            for group in json.loads(self.call("GET", prefix, media=_DISCOVERY))["items"]:
                for version in group["versions"]:
                    root = "/".join(filter(None, [prefix, group["metadata"].get("name"), version["version"]]))
                    for found in version.get("resources", []):
                        resource = ApiResource(root, found["resource"], found["scope"] == "Namespaced")
                        for name in (
                            resource.plural,
                            found["singularResource"],
                            *found.get("shortNames", []),
                        ):
                            yield name, resource


@functools.cache
def _api_of(kubeconfig_text: str) -> AdminApi:
    return AdminApi(yaml.safe_load(kubeconfig_text))


def admin_api(kubeconfig: Path) -> AdminApi:
    """Log in as the file says now, since a cluster that starts again in its folder has new keys."""
    try:
        return _api_of(kubeconfig.read_text())
    except FileNotFoundError:
        raise ClusterError(f"No cluster has written {kubeconfig}") from None
