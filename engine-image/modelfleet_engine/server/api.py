"""The HTTP routes."""

import asyncio
import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from modelfleet_engine.errors import RequestError
from modelfleet_engine.server.engine import Engine, Generation
from modelfleet_engine.server.parameters import parse_parameters
from modelfleet_engine.server.prompts import build_request
from modelfleet_engine.server.replies import Json, Reply, error_body, usage
from modelfleet_engine.server.text_stream import TextStream

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 4 << 20


class Api:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._model = engine.model
        self._created = int(time.time())
        # One thread keeps requests in order, and bounds the memory that tokenising takes.
        self._tokenizing = ThreadPoolExecutor(1, "tokenizer")
        self._is_draining = False
        self._in_flight = 0
        self._idle = asyncio.Event()
        self._idle.set()

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_openai_errors])
        application.add_routes(
            [
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._one_model),
                web.post("/v1/completions", partial(self._complete, is_chat=False)),
                web.post("/v1/chat/completions", partial(self._complete, is_chat=True)),
            ]
        )
        return application

    async def drain(self) -> None:
        """Refuses new requests, and returns once every accepted one has been answered."""
        self._is_draining = True
        await self._idle.wait()

    def _check_available(self) -> None:
        if self._engine.failure.done():
            raise RequestError("The model loop failed. See the server's log.", status=503)
        if self._is_draining:
            raise RequestError("The server is shutting down. Try again.", status=503)

    def _check_model(self, name: str | None) -> None:
        if name is not None and name != self._model.name:
            message = f"The model {name[:200]!r} does not exist. This server has {self._model.name!r}."
            raise RequestError(message, param="model", status=404, code="model_not_found")

    async def _health(self, _: web.Request) -> web.Response:
        self._check_available()
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self._engine.metrics.registry), headers=headers)

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model_card()]})

    async def _one_model(self, http_request: web.Request) -> web.Response:
        self._check_model(http_request.match_info["name"])
        return web.json_response(self._model_card())

    def _model_card(self) -> Json:
        return {
            "id": self._model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "modelfleet",
            "max_model_len": self._model.max_model_len,
        }

    async def _complete(self, http_request: web.Request, *, is_chat: bool) -> web.StreamResponse:
        self._check_available()
        self._in_flight += 1
        self._idle.clear()
        try:
            return await self._answer(http_request, is_chat=is_chat)
        finally:
            self._in_flight -= 1
            if self._in_flight == 0:
                self._idle.set()

    async def _answer(self, http_request: web.Request, *, is_chat: bool) -> web.StreamResponse:
        arrival_seconds = time.monotonic()
        parameters = parse_parameters(await _read_json(http_request), is_chat=is_chat)
        self._check_model(parameters.model)
        request = await asyncio.wrap_future(self._tokenizing.submit(build_request, parameters, self._model))
        # A completion continues its prompt's text. A chat message starts afresh.
        text = TextStream(self._model.tokenizer.decode, [] if is_chat else request.token_ids, parameters.stop)
        reply = Reply(self._model.name, is_chat=is_chat)
        with self._engine.generate(request, text, arrival_seconds) as generation:
            if parameters.stream:
                return await _stream(http_request, generation, reply, include_usage=parameters.include_usage)
            pieces = [piece async for piece in generation.pieces()]
        whole = "".join(piece.text for piece in pieces)
        return web.json_response(reply.whole(whole, pieces[-1].finish_reason, _usage(generation)))


def _usage(generation: Generation) -> Json:
    return usage(generation.request.prompt_tokens, generation.output_tokens)


async def _read_json(http_request: web.Request) -> object:
    try:
        return json.loads(await http_request.read())
    except web.HTTPRequestEntityTooLarge as error:
        raise RequestError(f"The body is over the limit of {MAX_BODY_BYTES} bytes.", status=413) from error
    except RecursionError as error:
        raise RequestError("The body's JSON is nested too deeply.") from error
    except (ValueError, web.RequestPayloadError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from error


async def _stream(
    http_request: web.Request, generation: Generation, reply: Reply, *, include_usage: bool
) -> web.StreamResponse:
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
    )

    async def send(event: Json) -> None:
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    with suppress(ConnectionError):
        await response.prepare(http_request)
        try:
            async for piece in generation.pieces():
                await send(reply.chunk(piece.text, piece.finish_reason))
        except RequestError as error:
            # With no [DONE], even a client that skips this event can tell that the answer is cut short.
            await send(error_body(error))
        else:
            if include_usage:
                await send(reply.usage_chunk(_usage(generation)))
            await response.write(b"data: [DONE]\n\n")
        await response.write_eof()
    return response


@web.middleware
async def _openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        refusal = error
    except web.HTTPError as error:
        refusal = RequestError(f"{error.reason}: {request.method} {request.path}", status=error.status)
    except Exception:
        log.exception("%s %s failed", request.method, request.path)
        refusal = RequestError("The request failed. See the server's log.", status=500)
    response = web.json_response(error_body(refusal), status=refusal.status)
    if refusal.status == 503:
        response.force_close()  # A retry on this connection would only come back here.
    return response
