"""A stand-in OpenAI server on loopback, for the faults and timings that a real engine can't give on cue."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web
from aiohttp.test_utils import TestServer

from modelfleet.measure.endpoint import OpenAiEndpoint

MODELFLEET = str(Path(sys.executable).with_name("modelfleet"))


@asynccontextmanager
async def fake_endpoint(answer, models=("m",), routes=()):
    """`answer(request, body)` gives a response, or the text of a chat completion."""

    async def complete(request):
        reply = await answer(request, await request.json())
        if isinstance(reply, str):
            return web.json_response({"choices": [{"message": {"content": reply}, "finish_reason": "stop"}]})
        return reply

    async def listed(_):
        return web.json_response({"data": [{"id": name} for name in models]})

    app = web.Application()
    app.add_routes([web.post(f"/v1/{route}completions", complete) for route in ("", "chat/")])
    app.add_routes([web.get("/v1/models", listed), *routes])
    async with TestServer(app) as server:
        yield OpenAiEndpoint(str(server.make_url("/v1")), models[0])


def refusal(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


async def modelfleet(*arguments, **options):
    """The real command, while this loop goes on serving."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        MODELFLEET, *map(str, arguments), stdout=pipe, stderr=pipe, **options
    )
    out, err = await process.communicate()
    assert b"Traceback" not in err, err.decode()
    return process.returncode, out.decode(), err.decode()


async def stream(request, body, first_seconds=0, gap_seconds=0, *, ends=True):
    """A word is a token, and the chat template costs 5."""

    async def event(**fields):
        await response.write(f"data: {json.dumps(fields)}\r\n\r\n".encode())

    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await event(choices=[{"delta": {"role": "assistant", "content": ""}}])
    count = body.get("max_tokens") or body["max_completion_tokens"]
    for index in range(count):
        await asyncio.sleep(gap_seconds if index else first_seconds)
        await event(choices=[{"delta": {"content": "word "}}])
    if ends:
        await event(choices=[{"delta": {}, "finish_reason": "length"}])
        if "stream_options" in body:
            prompt = 5 + len(body["messages"][-1]["content"].split())
            await event(choices=[], usage={"prompt_tokens": prompt, "completion_tokens": count})
        await response.write(b"data: [DONE]\n\n")
    return response
