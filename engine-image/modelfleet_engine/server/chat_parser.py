"""Splits a chat's output, as it arrives, into reasoning, content and tool calls."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from modelfleet_engine.server.fields import Json
from modelfleet_engine.server.markup import END_THINK, THINK, Markup
from modelfleet_engine.server.text_stream import start_of_partial


@dataclass(slots=True)
class MessageParts:
    content: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)


class ChatParser:
    """Parses one choice's text incrementally, with the same result however the text is cut up.

    Anything that is not a well-formed tool call is content. Each state is a method that moves what it can out
    of the buffer, and returns True if the next state should run at once.
    """

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._opener = markup.calls.opener if markup.calls else ""
        self._closer = markup.calls.closer if markup.calls else ""
        self._buffer = ""
        self._parts = MessageParts()
        self._is_final = False
        self._skips_space = markup.thinking == "begun"
        # The opener and whitespace before the current call, kept in case it is malformed.
        self._call_prefix = ""
        states = {"never": self._answer_start, "maybe": self._start, "begun": self._reasoning}
        self._state: Callable[[], bool] = states[markup.thinking]
        self.call_count = 0

    @property
    def is_done(self) -> bool:
        """Returns True once a tool call has been parsed, if the request allows only one."""
        return self.call_count > 0 and not self._markup.parallel_calls

    def feed(self, text: str, *, is_final: bool = False) -> MessageParts:
        """Takes more text, and returns the parts that are now certain. `is_final` flushes the rest."""
        self._buffer += text
        self._parts = MessageParts()
        self._is_final = is_final
        while not self.is_done:
            if self._skips_space:
                self._buffer = self._buffer.lstrip()
                self._skips_space = not self._buffer
            if not self._state():
                break
        return self._parts

    def _enter(self, state: Callable[[], bool], rest: str | None = None) -> bool:
        """Switches to `state`.

        `rest`, if given, is the text after a marker, whose leading space is dropped.
        """
        self._state = state
        if rest is not None:
            self._buffer, self._skips_space = rest, True
        return True

    def _take_until(self, marker: str) -> tuple[str, str | None]:
        """Removes from the buffer the text that is certainly before `marker`, less trailing whitespace.

        Returns that text, and what follows the marker, or None if the marker has not arrived.
        """
        before, found, rest = self._buffer.partition(marker)
        if found:
            text = before.rstrip()
        else:
            text = before if self._is_final else before[: start_of_partial(before, marker)].rstrip()
        self._buffer = self._buffer[len(text) :]
        return text, rest if found else None

    def _start(self) -> bool:
        text = self._buffer.lstrip()
        if text.startswith(THINK):
            return self._enter(self._reasoning, text.removeprefix(THINK))
        return (self._is_final or not THINK.startswith(text)) and self._enter(self._answer_start)

    def _reasoning(self) -> bool:
        text, rest = self._take_until(END_THINK)
        self._parts.reasoning += text
        return rest is not None and self._enter(self._answer_start, rest)

    def _answer_start(self) -> bool:
        if self._markup.calls is None:
            return self._enter(self._plain)
        if self._opener:
            return self._enter(self._before_call)
        if not (text := self._buffer.lstrip()) and not self._is_final:
            return False
        return self._enter(self._call if text.startswith("{") else self._plain)

    def _plain(self) -> bool:
        self._parts.content += self._buffer
        self._buffer = ""
        return False

    def _before_call(self) -> bool:
        text, rest = self._take_until(self._opener)
        self._parts.content += text
        if rest is None:
            return False
        self._call_prefix = self._buffer[: len(self._buffer) - len(rest)]
        self._buffer = rest
        return self._enter(self._call)

    def _call(self) -> bool:
        text = self._buffer.lstrip()
        try:
            value, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            if text[:1] in "{[" and not self._is_final:
                return False
            value, end = None, 0
        items = value if isinstance(value, list) else [value]
        calls = [call for item in items if (call := self._read_call(item))]
        if not calls or len(calls) < len(items):
            self._parts.content += self._call_prefix
            return self._enter(self._before_call if self._opener else self._plain)
        for call in calls if self._markup.parallel_calls else calls[:1]:
            # Mistral's templates accept only ids of nine letters and digits.
            identity = {"index": self.call_count, "id": secrets.token_hex(5)[:9], "type": "function"}
            self._parts.calls.append(identity | {"function": call})
            self.call_count += 1
        return self._enter(self._after_call, text[end:])

    def _after_call(self) -> bool:
        if self._buffer.startswith(self._closer):
            return self._enter(self._answer_start, self._buffer.removeprefix(self._closer))
        if self._closer.startswith(self._buffer):
            return False
        return self._enter(self._answer_start)

    def _read_call(self, value: object) -> Json | None:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
            return None
        arguments = value.get("arguments", value.get("parameters", {}))
        # With no opener, only its name tells a call from an answer that happens to be JSON.
        if not isinstance(arguments, dict) or not (self._opener or name in self._markup.function_names):
            return None
        return {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
