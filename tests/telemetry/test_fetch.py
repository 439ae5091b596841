import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from modelfleet.telemetry.fetch import fetch_text


@pytest.mark.parametrize(("chunks", "is_read"), [(10, True), (1000, False)])
async def test_a_page_in_a_great_many_tiny_chunks_is_unknown(session, chunks, is_read):
    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(chunks):
            await response.write(b"#")
        return response

    async with RawTestServer(answer) as server:
        text = await fetch_text(session, str(server.make_url("/")), 30, largest_bytes=2**16)
    assert text == ("#" * chunks if is_read else None)


async def test_the_limit_is_on_the_page_as_it_is_after_decompression(session):
    async def answer(_):
        response = web.Response(text="#" * 2**17)
        response.enable_compression()
        return response

    async with RawTestServer(answer) as server:
        texts = [await fetch_text(session, str(server.make_url("/")), 30, limit) for limit in (2**16, 2**17)]
    assert texts == [None, "#" * 2**17]
