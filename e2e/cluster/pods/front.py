"""Lets the host call any Service: /<namespace>/<service>/<path> goes to its port 8000.

Unlike `kubectl port-forward`, which sticks to one pod, each request takes the Service's own route.
"""

from collections.abc import AsyncIterator, Mapping

import aiohttp
from aiohttp import web

_SESSION = web.AppKey("session", aiohttp.ClientSession)
_UPSTREAM = web.AppKey("upstream", str)
_PER_CONNECTION = {"connection", "content-length", "expect", "host", "keep-alive", "transfer-encoding"}


def application(upstream: str = "http://{service}.{namespace}.svc.cluster.local.:8000") -> web.Application:
    app = web.Application(client_max_size=64 << 20)
    app[_UPSTREAM] = upstream
    app.cleanup_ctx.append(_session)
    app.router.add_get("/health", _health)
    app.router.add_route("*", "/{namespace:[a-z0-9-]+}/{service:[a-z0-9-]+}/{path:.*}", _forward)
    return app


async def _session(app: web.Application) -> AsyncIterator[None]:
    async with aiohttp.ClientSession(
        # A Service picks a pod for each connection, so none is kept.
        connector=aiohttp.TCPConnector(limit=0, force_close=True, use_dns_cache=False),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
        auto_decompress=False,
        skip_auto_headers=["Accept-Encoding", "Content-Type"],
    ) as app[_SESSION]:
        yield


async def _health(request: web.Request) -> web.Response:
    return web.Response()


async def _forward(request: web.Request) -> web.StreamResponse:
    origin = request.app[_UPSTREAM].format_map(request.match_info)
    try:
        upstream = await request.app[_SESSION].request(
            request.method,
            f"{origin}/{request.match_info['path']}",
            params=request.query,
            headers=_end_to_end(request.headers),
            data=await request.read() or None,
            allow_redirects=False,
        )
    except (aiohttp.ClientError, TimeoutError) as error:
        message = f"No ready pod answers at {origin}: {error}"
        return web.json_response({"error": {"message": message, "type": "bad_gateway"}}, status=502)
    async with upstream:
        response = web.StreamResponse(status=upstream.status, headers=_end_to_end(upstream.headers))
        await response.prepare(request)
        # If the pod cuts its answer short, this raises, and the caller's is cut short too.
        async for chunk in upstream.content.iter_any():
            await response.write(chunk)
        return response


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _PER_CONNECTION]


if __name__ == "__main__":
    web.run_app(application(), port=8000, handler_cancellation=True, shutdown_timeout=1)
