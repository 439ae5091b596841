"""Checks a request's body. Each parameter is honoured or refused, unless it can't change the output."""

import secrets
from dataclasses import dataclass
from typing import Any

from modelfleet_engine.errors import RequestError
from modelfleet_engine.scheduling.request import Sampling

MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
_OPENAI_DEFAULT_MAX_TOKENS = 16
_ROLES = ("system", "developer", "user", "assistant")

_NO_EFFECT = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# Clients often send these at their defaults, which is the same as leaving them out.
_ONLY_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0, 0.0),
    "presence_penalty": (0, 0.0),
    "repetition_penalty": (1, 1.0),
    "min_p": (0, 0.0),
    "min_tokens": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


@dataclass(frozen=True, kw_only=True)
class Parameters:
    model: str | None
    prompt: str | list[int] | None
    messages: list[dict[str, str]] | None
    max_tokens: int | None  # None runs to the end of the context.
    sampling: Sampling
    stop: tuple[str, ...]
    ignore_eos: bool
    stream: bool
    include_usage: bool


class _Fields:
    """A JSON object whose keys are taken one by one, so that what is left over can be refused."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise RequestError(f"{path or 'The body'} must be a JSON object.", param=path or None)
        self._left = {key: item for key, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    def invalid(self, key: str, problem: str, code: str | None = None) -> RequestError:
        name = self._prefix + key[:100]
        return RequestError(f"{name} {problem}.", param=name, code=code)

    def take(self, key: str) -> Any:
        return self._left.pop(key, None)

    def text(self, key: str) -> str | None:
        value = self.take(key)
        if value is None or isinstance(value, str):
            return value
        raise self.invalid(key, "must be a string")

    def flag(self, key: str) -> bool:
        value = self.take(key)
        if value is None or isinstance(value, bool):
            return bool(value)
        raise self.invalid(key, "must be true or false")

    def integer(self, key: str, low: int, high: int = 2**63 - 1) -> int | None:
        value = self.take(key)
        if value is None or (type(value) is int and low <= value <= high):
            return value
        raise self.invalid(key, f"must be an integer from {low} to {high}")

    def number(self, key: str, low: float, high: float, default: float) -> float:
        value = self.take(key)
        if value is None:
            return default
        if type(value) in (int, float) and low <= value <= high:
            return float(value)
        raise self.invalid(key, f"must be a number from {low} to {high}")

    def allow_only(self, key: str, neutral: tuple[object, ...]) -> None:
        value = self._left.get(key)
        # Types count: `logprobs: 0` asks for something, and `logprobs: false` does not.
        if any(type(value) is type(item) and value == item for item in neutral):
            self.take(key)

    def refuse_the_rest(self) -> None:
        for key in self._left:
            raise self.invalid(key, "is not supported. Leave it out", "unsupported_parameter")


def parse_parameters(body: object, *, is_chat: bool) -> Parameters:
    fields = _Fields(body)
    max_tokens = fields.integer("max_tokens", 1)
    max_tokens = fields.integer("max_completion_tokens", 1) or max_tokens
    stream_options = fields.take("stream_options")
    options = _Fields({} if stream_options is None else stream_options, "stream_options")
    parameters = Parameters(
        model=fields.text("model"),
        prompt=None if is_chat else _prompt(fields),
        messages=_messages(fields) if is_chat else None,
        max_tokens=max_tokens or (None if is_chat else _OPENAI_DEFAULT_MAX_TOKENS),
        sampling=_sampling(fields),
        stop=_stop(fields),
        ignore_eos=fields.flag("ignore_eos"),
        stream=fields.flag("stream"),
        include_usage=options.flag("include_usage"),
    )
    options.take("include_obfuscation")
    options.allow_only("continuous_usage_stats", (False,))
    options.refuse_the_rest()
    for key in _NO_EFFECT:
        fields.take(key)
    for key, neutral in _ONLY_NEUTRAL.items():
        fields.allow_only(key, neutral)
    fields.refuse_the_rest()
    return parameters


def _sampling(fields: _Fields) -> Sampling:
    seed = fields.integer("seed", -(2**63), 2**64 - 1)
    return Sampling(
        temperature=fields.number("temperature", 0, 2, default=1),
        top_p=fields.number("top_p", 0, 1, default=1),
        top_k=max(0, fields.integer("top_k", -1) or 0),
        seed=secrets.randbits(63) if seed is None else seed,
    )


def _stop(fields: _Fields) -> tuple[str, ...]:
    value = fields.take("stop")
    stop = [] if value is None else value if isinstance(value, list) else [value]
    if len(stop) > MAX_STOP_STRINGS or not all(
        isinstance(item, str) and 0 < len(item) <= MAX_STOP_CHARACTERS for item in stop
    ):
        raise fields.invalid(
            "stop", f"must be up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_CHARACTERS} characters"
        )
    return tuple(stop)


def _prompt(fields: _Fields) -> str | list[int]:
    value = fields.take("prompt")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | list):
        value = value[0]
    if isinstance(value, str) or (isinstance(value, list) and all(type(item) is int for item in value)):
        return value
    raise fields.invalid("prompt", "must be one string or one list of token ids")


def _messages(fields: _Fields) -> list[dict[str, str]]:
    value = fields.take("messages")
    if not isinstance(value, list) or not value:
        raise fields.invalid("messages", "must be a list of at least one message")
    return [_message(_Fields(item, f"messages[{index}]")) for index, item in enumerate(value)]


def _message(fields: _Fields) -> dict[str, str]:
    role = fields.text("role")
    if role not in _ROLES:
        raise fields.invalid("role", f"must be one of {', '.join(_ROLES)}")
    # Templates know the system role only by its older name.
    message = {"role": "system" if role == "developer" else role, "content": _content(fields)}
    if name := fields.text("name"):
        message["name"] = name
    for key in ("tool_calls", "annotations"):
        fields.allow_only(key, ([],))
    fields.refuse_the_rest()
    return message


def _content(fields: _Fields) -> str:
    value = fields.take("content")
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in value
    ):
        return "\n".join(part["text"] for part in value)
    raise fields.invalid("content", "must be a string or a list of text parts")
