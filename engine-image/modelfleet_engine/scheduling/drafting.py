"""Where a step's guesses come from."""

import sys
from collections.abc import Sequence

from modelfleet_engine.scheduling.request import Request

# Bounds the time that a search takes in a very long context.
_WINDOW_TOKENS = 32768


class NgramDrafter:
    """Guesses that the last few tokens go on as they did when they last occurred."""

    def __init__(self, draft_tokens: int, shortest_match: int, longest_match: int) -> None:
        self._draft_tokens = draft_tokens
        self._match_sizes = range(shortest_match, longest_match + 1)
        # A character for each token, so that `rfind` does the searching.
        self._texts: dict[Request, str] = {}

    def propose(self, request: Request, most_tokens: int) -> Sequence[int]:
        token_ids = request.token_ids
        text = self._texts.get(request, "")
        text += "".join([chr(token_id % sys.maxunicode) for token_id in token_ids[len(text) :]])
        self._texts[request] = text
        end, matched = len(text) - 1, 0
        for size in self._match_sizes:
            # A longer match ends in a shorter one, so it ends no later than the last of those.
            if (start := text.rfind(text[-size:], max(0, len(text) - _WINDOW_TOKENS), end)) < 0:
                break
            end, matched = start + size, size
        if not matched:
            return ()
        # A short match is weak evidence, and each wrong guess costs a row of the batch.
        trusted = self._draft_tokens if matched == self._match_sizes[-1] else matched
        count = min(most_tokens, self._draft_tokens, trusted)
        # A match close to the end is a loop, which may go round again.
        return (token_ids[end : end + count] * count)[:count]

    def forget(self, request: Request) -> None:
        self._texts.pop(request, None)


class PlaceholderDrafter:
    """Reserves room for guesses, which a backend with a draft model fills in."""

    def __init__(self, draft_tokens: int) -> None:
        self._draft_tokens = draft_tokens

    def propose(self, request: Request, most_tokens: int) -> Sequence[int]:
        return [0] * min(most_tokens, self._draft_tokens)

    def forget(self, request: Request) -> None:
        pass
