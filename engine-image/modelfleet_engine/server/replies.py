"""The JSON that OpenAI's clients expect."""

import time
import uuid
from typing import Any

from modelfleet_engine.errors import RequestError

Json = dict[str, Any]


def error_body(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def usage(prompt_tokens: int, output_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": prompt_tokens + output_tokens,
    }


class Reply:
    """One answer, whole or in chunks."""

    def __init__(self, model_name: str, *, is_chat: bool) -> None:
        self._is_chat = is_chat
        self._has_begun = False
        self._header = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self, text: str, finish_reason: str | None, usage: Json) -> Json:
        content: Json = (
            {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        )
        return self._body("chat.completion", [_choice(content, finish_reason)]) | {"usage": usage}

    def chunk(self, text: str, finish_reason: str | None) -> Json:
        delta = {"content": text} if self._has_begun else {"role": "assistant", "content": text}
        self._has_begun = True
        content: Json = {"delta": delta} if self._is_chat else {"text": text}
        return self._body("chat.completion.chunk", [_choice(content, finish_reason)])

    def usage_chunk(self, usage: Json) -> Json:
        return self._body("chat.completion.chunk", []) | {"usage": usage}

    def _body(self, chat_kind: str, choices: list[Json]) -> Json:
        return {
            **self._header,
            "object": chat_kind if self._is_chat else "text_completion",
            "choices": choices,
        }


def _choice(content: Json, finish_reason: str | None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
