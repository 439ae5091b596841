"""A read-only mirror that answers like the Hugging Face hub, for pods with no route out."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiohttp import web

LISTING = ".listing.json"

_ROOT = web.AppKey("root", Path)
_STAND_IN_RANGE_BYTES = 32 << 20


@dataclass(frozen=True)
class Repository:
    name: str
    folder: Path
    commit: str
    files: dict[str, dict[str, Any]]


def application(root: Path) -> web.Application:
    app = web.Application()
    app[_ROOT] = root
    model = r"{model:\w[\w.-]*(?:/\w[\w.-]*)?}"
    app.router.add_get(f"/api/models/{model}/revision/{{revision}}", _model_info)
    app.router.add_get(f"/api/models/{model}/tree/{{revision}}", _tree)
    app.router.add_get(f"/api/models/{model}", _model_info)
    app.router.add_get(f"/{model}/resolve/{{revision}}/{{file:.+}}", _resolve)
    return app


async def _model_info(request: web.Request) -> web.Response:
    repository = _find(request)
    with_sizes = request.query.get("blobs", "").lower() in ("true", "1")
    siblings = [
        {"rfilename": name, **(_describe(name, file, "blobId", "sha256") if with_sizes else {})}
        for name, file in repository.files.items()
    ]
    return web.json_response(
        {
            "id": repository.name,
            "sha": repository.commit,
            "private": False,
            "gated": False,
            "siblings": siblings,
        }
    )


async def _tree(request: web.Request) -> web.Response:
    files = _find(request).files
    return web.json_response(
        [
            {"type": "file", "path": name, **_describe(name, file, "oid", "oid")}
            for name, file in files.items()
        ]
    )


async def _resolve(request: web.Request) -> web.StreamResponse:
    repository, name = _find(request), request.match_info["file"]
    headers = {"X-Repo-Commit": repository.commit}
    if name not in repository.files:
        raise web.HTTPNotFound(headers=headers | _error("EntryNotFound", "Entry not found"))
    size, path = repository.files[name]["size"], repository.folder / name
    headers |= {"X-Linked-Etag": f'"{repository.files[name]["sha256"]}"', "X-Linked-Size": str(size)}
    if path.stat().st_size == size:
        return web.FileResponse(path, headers=headers)

    # A stand-in holds only its header. Zeros follow, for clients that read a little past it.
    if request.method == "HEAD":
        return web.Response(headers=headers | {"Content-Length": str(size), "Accept-Ranges": "bytes"})
    start, stop, _ = request.http_range.indices(size)
    if not 0 < stop - start <= _STAND_IN_RANGE_BYTES:
        raise web.HTTPForbidden(
            headers={"X-Error-Message": f"{repository.name} is a stand-in with no weights"}
        )
    body = path.read_bytes()[start:stop].ljust(stop - start, b"\0")
    return web.Response(
        status=206, body=body, headers=headers | {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}
    )


def _find(request: web.Request) -> Repository:
    name = request.match_info["model"]
    folder = request.app[_ROOT] / name
    if not (folder / LISTING).exists():
        # Like the hub, which doesn't tell an anonymous caller whether a name is private or unused.
        if "Authorization" in request.headers:
            raise web.HTTPNotFound(headers=_error("RepoNotFound", "Repository not found"))
        # The client infers the code from a 401 only over HTTPS, so it is spelled out.
        raise web.HTTPUnauthorized(headers=_error("RepoNotFound", "Invalid username or password."))
    repository = Repository(name, folder, **json.loads((folder / LISTING).read_text()))
    revision = request.match_info.get("revision", "main")
    if revision not in ("main", repository.commit):
        raise web.HTTPNotFound(headers=_error("RevisionNotFound", "Invalid rev id"))
    return repository


def _describe(name: str, file: dict[str, Any], id_key: str, digest_key: str) -> dict[str, Any]:
    """The hub's two listings spell the same facts with different keys."""
    described = {"size": file["size"], id_key: file["sha256"][:40]}
    if name.endswith((".safetensors", ".gguf")):
        described["lfs"] = {digest_key: file["sha256"], "size": file["size"], "pointerSize": 134}
    return described


def _error(code: str, message: str) -> dict[str, str]:
    return {"X-Error-Code": code, "X-Error-Message": message}


if __name__ == "__main__":
    web.run_app(application(Path(sys.argv[1])), port=8000, shutdown_timeout=1)
