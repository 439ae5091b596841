"""A repository in an OCI registry: logging in, and reading its manifests and blobs."""

import base64
import hashlib
import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import requests
from oras.auth import get_auth_backend
from oras.container import Container

from modelfleet.agents.sources.remote import connection_cause, resumed
from modelfleet.api.base import Json
from modelfleet.model.report import InspectionError

_WAIT_SECONDS = (
    10,
    120,
)  # To connect, and for a byte: a caching registry may fetch a blob before it answers.
_CHUNK_BYTES = 256 << 10
_MOST_MANIFEST_BYTES = 4 << 20  # The specification's own limit.
_MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")
_NEARBY = re.compile(r"(localhost|127(\.\d+){3}|.+\.svc(\.cluster\.local)?)(:\d+)?")
_ECR = re.compile(r"\d{12}\.dkr\.ecr\.([a-z0-9-]+)\.amazonaws\.com(\.cn)?")


class _PatientSession(requests.Session):
    """Gives every request a deadline. oras sets none on its own, which fetch tokens."""

    def request(self, *args: Any, **options: Any) -> requests.Response:
        options.setdefault("timeout", _WAIT_SECONDS)
        return super().request(*args, **options)


class RegistryClient:
    def __init__(self, repo: str) -> None:
        self._repo = repo
        self._host, _, self._path = repo.removeprefix("oci://").partition("/")
        if self._host in _DOCKER_HUB:
            self._host, self._path = (
                _DOCKER_HUB[-1],
                self._path if "/" in self._path else f"library/{self._path}",
            )
        address, self._login = _pull_secret_entry(self._host, self._path)
        self._scheme = "http" if address.startswith("http://") else "https"
        self._session = _PatientSession()
        self._authorization: dict[str, str] = {}
        self._logging_in = threading.Lock()

    def manifest(self, reference: str) -> tuple[str, Json]:
        """Return the digest and the content of the manifest that a tag or a digest names."""
        accepted = {"Accept": ", ".join(_MANIFEST_TYPES)}
        with self._get(f"manifests/{quote(reference, safe=':')}", accepted) as reply:
            body = b""
            for chunk in reply.iter_content(_CHUNK_BYTES):
                if len(body := body + chunk) > _MOST_MANIFEST_BYTES:
                    raise self._unreachable("its manifest is too long")
        digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
        if reference.startswith("sha256:") and digest != reference:
            message = (
                f"The registry's manifest for {self._repo}@{reference} has another digest. Push it again."
            )
            raise InspectionError("ModelChanged", message)
        return digest, json.loads(body)

    def blob(self, digest: str, start: int, end: int) -> Iterator[bytes]:
        return resumed(lambda at: self._blob_once(digest, at, end), start)

    def _blob_once(self, digest: str, start: int, end: int) -> Iterator[bytes]:
        if start >= end:
            return
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with self._get(f"blobs/{digest}", headers) as reply:
            skip = 0 if reply.status_code == 206 else start  # A registry need not serve ranges.
            for chunk in reply.iter_content(_CHUNK_BYTES):
                piece, skip = chunk[skip : skip + end - start], max(0, skip - len(chunk))
                start += len(piece)
                yield piece
                if start == end and reply.status_code != 206:
                    return
        if start < end:
            raise self._unreachable(f"blob {digest[:19]} is shorter than its manifest says")

    @contextmanager
    def _get(self, path: str, headers: dict[str, str]) -> Iterator[requests.Response]:
        try:
            reply = self._send(path, headers)
            if reply.status_code == 401:  # At first, and whenever a token has expired.
                reply.close()
                with self._logging_in:
                    self._authorization = self._answer(reply)
                reply = self._send(path, headers)
            with reply:
                if reply.status_code not in (200, 206):
                    raise self._refusal(reply.status_code, path)
                yield reply
        except requests.RequestException as error:
            raise self._unreachable(connection_cause(error)) from None

    def _send(self, path: str, headers: dict[str, str]) -> requests.Response:
        # The session drops the login when a blob redirects to another host.
        url = f"{self._scheme}://{self._host}/v2/{self._path}/{path}"
        try:
            return self._session.get(url, headers=headers | self._authorization, stream=True)
        except requests.exceptions.SSLError as error:
            speaks_no_tls = re.search("WRONG_VERSION_NUMBER|record layer failure", str(error))
            if not (speaks_no_tls and self._scheme == "https" and _NEARBY.fullmatch(self._host)):
                raise
            self._scheme = "http"
            return self._send(path, headers)

    def _answer(self, challenge: requests.Response) -> dict[str, str]:
        """Return the header that answers a challenge, or none if there is no login to answer with."""
        scheme = challenge.headers.get("Www-Authenticate", "").partition(" ")[0].lower()
        backend = get_auth_backend("token" if scheme == "bearer" else "basic", self._session)
        if login := self._login or _ecr_login(self._host):
            backend.set_basic_auth(*login)
        else:
            docker_name = "https://index.docker.io/v1/" if self._host in _DOCKER_HUB else self._host
            named = Container(self._path)
            named.registry = docker_name
            backend.load_configs(named)  # What `docker login` left, on a user's own machine.
        try:
            return dict(backend.authenticate_request(challenge, {})[0])
        except AttributeError:  # How oras says that it has no login, or that the challenge has no realm.
            return {}

    def _refusal(self, status: int, path: str) -> InspectionError:
        if status in (401, 403):
            fix = (
                "Check the login in the pull secret, and that it may pull this repository"
                if self._login
                else f"Check the name, and set sourceSecretRef to a pull secret for {self._host} (offline, "
                "`docker login`)"
            )
            return InspectionError("ModelAccessDenied", f"The registry refused to serve {self._repo}. {fix}.")
        if status == 404:
            kind, _, name = path.partition("/")
            what = "blob" if kind == "blobs" else "digest" if ":" in name else "tag"
            message = f"{self._repo} has no {what} {name}. Check the name, or push the model again."
            return InspectionError("ModelNotFound", message)
        return self._unreachable(f"it answered {status}")

    def _unreachable(self, cause: str) -> InspectionError:
        message = f"{self._repo} can't be read from the registry: {cause}. Check the route to {self._host}."
        return InspectionError("SourceUnreachable", message)


def _pull_secret_entry(host: str, path: str) -> tuple[str, tuple[str, str] | None]:
    """Return the address and the login that the pod's pull secrets have for a repository.

    An entry for a part of a registry comes before one for all of it.
    """
    hosts = _DOCKER_HUB if host in _DOCKER_HUB else (host,)
    try:
        for name in sorted(name for name in os.environ if name.startswith("MODELFLEET_PULL_SECRET")):
            entries = json.loads(os.environ[name])["auths"]
            for address in sorted(entries, key=len, reverse=True):
                scope = re.sub(r"^https?://|(/v[12])?/?$", "", address)
                if any(f"{each}/{path}/".startswith(f"{scope}/") for each in hosts):
                    entry = entries[address]
                    if entry.get("auth"):
                        return address, _decoded(entry["auth"])
                    return address, (entry["username"], entry["password"]) if entry.get("username") else None
    except (AttributeError, LookupError, TypeError, ValueError):
        message = (
            "The pull secret is not a Docker config. Make it with `kubectl create secret docker-registry`."
        )
        raise InspectionError("ModelAccessDenied", message) from None
    return "", None


def _ecr_login(host: str) -> tuple[str, str] | None:
    """Exchange the pod's AWS identity for a login, if the registry is ECR and the pod has one."""
    if not (ecr := _ECR.fullmatch(host)):
        return None
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
    from botocore.session import Session

    try:
        granted = Session().create_client("ecr", region_name=ecr[1]).get_authorization_token()
    except NoCredentialsError:
        return None
    except (BotoCoreError, ClientError) as error:
        message = f"ECR gave no login ({type(error).__name__}). Grant the pod ecr:GetAuthorizationToken."
        raise InspectionError("ModelAccessDenied", message) from None
    return _decoded(granted["authorizationData"][0]["authorizationToken"])


def _decoded(auth: str) -> tuple[str, str]:
    user, _, password = base64.b64decode(auth).decode().partition(":")
    return user, password
