from dataclasses import dataclass

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer


@dataclass
class Site:
    """A server on loopback that answers each path with its text in `pages`, and any other with a 404."""

    address: str
    pages: dict[str, str]


@pytest.fixture
async def site():
    pages = {}

    async def answer(request):
        return web.Response(text=pages.get(request.path), status=200 if request.path in pages else 404)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(app) as server:
        yield Site(f"{server.host}:{server.port}", pages)


@pytest.fixture
async def session():
    async with aiohttp.ClientSession() as opened:
        yield opened
