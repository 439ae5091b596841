"""The path from the host to the gateway must neither hide a cut stream nor keep a dropped one alive."""

import asyncio
import socket
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from e2e.cluster.relay import relay


@asynccontextmanager
async def asking(handler):
    """The response of a server with this handler, through the relay."""
    service = web.Application()
    service.router.add_post("/default/v1/completions", handler)
    async with TestServer(service) as server, aiohttp.ClientSession() as session:
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/default/v1/completions"
        relaying = asyncio.create_task(relay({listener: ("127.0.0.1", server.port)}))
        try:
            async with session.post(url, data=b"question") as response:
                yield response
        finally:
            relaying.cancel()


async def begin_stream(request):
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(await request.read() + b"\n")
    return response


async def test_a_stream_arrives_as_it_is_sent_and_a_cut_is_seen_as_one():
    first_line_seen = asyncio.Event()

    async def cut(request):
        response = await begin_stream(request)
        await first_line_seen.wait()
        request.transport.abort()
        return response

    async with asking(cut) as response:
        assert await response.content.readline() == b"question\n"
        first_line_seen.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


async def test_a_caller_that_leaves_frees_the_pod():
    freed = asyncio.Event()

    async def endless(request):
        await begin_stream(request)
        try:
            await asyncio.Future()
        finally:
            freed.set()

    async with asking(endless) as response:
        await response.content.readline()
        response.close()
        await asyncio.wait_for(freed.wait(), 60)
