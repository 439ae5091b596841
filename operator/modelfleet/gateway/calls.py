"""Lists the proxied routes, and reads the model and the prompt from a request's body.

Only `model` is checked here. The engine judges the rest, so any other field may hold anything.
"""

from array import array
from dataclasses import dataclass
from hashlib import shake_128
from typing import Any

from pydantic_core import from_json, to_json

from modelfleet.api.base import Json
from modelfleet.gateway.errors import Refusal
from modelfleet.gateway.prefixes import HashedPrompt, chain

ROUTES = ("chat/completions", "completions", "embeddings", "rerank", "responses")

_ASK_FOR_USAGE = b'{"stream_options":{"include_usage":true},'
# An image costs some hundreds of tokens, however long its base64 is.
_ATTACHMENT_BYTES = 2048
_ATTACHMENTS = ("image_url", "input_image", "input_audio", "audio_url", "video_url", "file", "input_file")
_MAX_ATTACHMENTS = 64


@dataclass(slots=True)
class Call:
    """A client's request, with the body that the engine will get."""

    route: str
    model: str
    prompt: HashedPrompt
    body: bytes
    hides_usage: bool = False
    """Whether only the gateway asked for the stream's token counts, so the client must not see them."""


def parse_call(route: str, body: bytes) -> Call:
    """Parse a body, and make a streamed completion ask for its token counts. Raises Refusal."""
    try:
        fields = from_json(body, cache_strings="keys")
    except ValueError as error:
        raise Refusal(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("model"), str):
        message = "The body must be a JSON object whose `model` is the name of an InferenceService."
        raise Refusal(400, "missing_model", message)
    call = Call(route, fields["model"], _prompt(route, fields), body)
    if route.endswith("completions") and fields.get("stream") is True:
        options = fields.get("stream_options")
        if "stream_options" not in fields:
            call.body, call.hides_usage = _ASK_FOR_USAGE + body.lstrip()[1:], True
        elif options is None or (isinstance(options, dict) and options.get("include_usage") in (None, False)):
            fields["stream_options"] = (options or {}) | {"include_usage": True}
            call.body, call.hides_usage = to_json(fields), True
    return call


def _prompt(route: str, fields: Json) -> HashedPrompt:
    if route in ("embeddings", "rerank"):
        # Nothing that they compute is used again, so they have a size and no blocks.
        return HashedPrompt(sum(len(_flatten(fields.get(name))) for name in ("input", "query", "documents")))
    salt = _flatten(fields.get("cache_salt"))
    if route == "completions":
        return chain([_flatten(fields.get("prompt"))], 1, salt)
    # Chat templates put tools and instructions first.
    parts = [_flatten(fields[name]) for name in ("tools", "instructions") if fields.get(name)]
    messages = fields.get("input" if route == "responses" else "messages")
    opening_parts = None
    for message in messages if isinstance(messages, list) else [messages]:
        if not isinstance(message, dict):
            message = {"role": "user", "content": message}
        parts.append(_content(message["content"]) if message.get("content") else to_json(message))
        if opening_parts is None and message.get("role") == "user":
            opening_parts = len(parts)
    return chain(parts, opening_parts or len(parts), salt)


def _content(content: Any) -> bytes:
    if not isinstance(content, list):
        return _flatten(content)
    pieces = []
    for index, piece in enumerate(content):
        if isinstance(piece, dict) and piece.get("type") in _ATTACHMENTS and index < _MAX_ATTACHMENTS:
            pieces.append(shake_128(to_json(piece)).digest(_ATTACHMENT_BYTES))
        else:
            pieces.append(_flatten(piece.get("text", piece) if isinstance(piece, dict) else piece))
    return b"".join(pieces)


def _flatten(value: Any) -> bytes:
    """Turn text, token ids or a batch of either into bytes, at about four bytes a token."""
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, list):
        try:
            return array("I", value).tobytes()
        except (TypeError, OverflowError):
            return b"".join(map(_flatten, value))
    return b"" if value is None else to_json(value)
