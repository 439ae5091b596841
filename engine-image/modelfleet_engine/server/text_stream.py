"""Turns tokens into text that is safe to send: whole characters, and no part of a stop string."""

from collections.abc import Callable, Sequence

_CONTEXT_TOKENS = 4
_MAX_CHARACTER_TOKENS = 4
_MAX_HELD_TOKENS = 32


class TextStream:
    """Detokenises incrementally, holding back partial characters and possible starts of a stop string."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], prompt_ids: Sequence[int], stop: Sequence[str]
    ) -> None:
        self._decode = decode
        self.stop = stop  # It may be set later, and then applies to later text.
        # A token's text can depend on those before it, as with a leading space.
        self._context = list(prompt_ids[-_CONTEXT_TOKENS:])
        while self._context and "\ufffd" in decode(self._context):
            del self._context[0]
        self._pending: list[int] = []
        self._held = ""
        self.decoded_characters = 0
        self.is_stopped = False

    def push(self, token_id: int) -> str:
        """Takes one token, and returns the text that is now safe to send."""
        self._pending.append(token_id)
        text = self._pending_text()
        if not text.endswith("\ufffd"):
            return self._release(text, len(self._pending))
        if len(self._pending) < _MAX_HELD_TOKENS:
            return ""
        # A run this long is not one unfinished character, so release what later tokens can't change.
        for count in range(len(self._pending) - _MAX_CHARACTER_TOKENS, 0, -1):
            settled = self._pending_text(count)
            if settled + self._decode(self._pending[count:]) == text:
                return self._release(settled, count)
        return ""

    def flush(self) -> str:
        """Returns the text that was held back. Call it once no more tokens will come."""
        if self.is_stopped:
            return ""
        text = self._release(self._pending_text(), len(self._pending)) + self._held
        self._held = ""
        return text

    def _pending_text(self, count: int | None = None) -> str:
        before = self._decode(self._context)
        text = self._decode(self._context + self._pending[:count])
        return text[len(before) :] if text.startswith(before) else self._decode(self._pending[:count])

    def _release(self, text: str, tokens: int) -> str:
        if text or not self._context:  # A skipped special token is no context.
            self._context = self._pending[:tokens]
        del self._pending[:tokens]
        self.decoded_characters += len(text)
        if not self.stop:
            return text
        text = self._held + text
        if found := [index for stop in self.stop if (index := text.find(stop)) >= 0]:
            self.is_stopped, self._held = True, ""
            return text[: min(found)]
        safe = min(start_of_partial(text, stop) for stop in self.stop)
        self._held = text[safe:]
        return text[:safe]


def start_of_partial(text: str, stop: str) -> int:
    """Returns the index at which an unfinished `stop` begins at the end of `text`, or else `len(text)`."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
