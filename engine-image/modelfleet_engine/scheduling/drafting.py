"""Proposes draft tokens for speculative decoding."""

import sys
from collections.abc import Sequence

from modelfleet_engine.scheduling.request import Request

# Only this many recent tokens are searched, which bounds the time in a very long context.
_WINDOW_TOKENS = 32768


class NgramDrafter:
    """Finds where the last few tokens last occurred, and proposes the tokens that followed them there."""

    def __init__(self, draft_tokens: int, shortest_match: int, longest_match: int) -> None:
        self._draft_tokens = draft_tokens
        self._match_sizes = range(shortest_match, longest_match + 1)
        # Each request's tokens are kept as one character each, so that `rfind` can search them.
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
        # A short match is weak evidence, and each rejected draft token costs a row of the batch.
        trusted = self._draft_tokens if matched == self._match_sizes[-1] else matched
        count = min(most_tokens, self._draft_tokens, trusted)
        # A match close to the end suggests a loop, so repeat it to fill the draft.
        return (token_ids[end : end + count] * count)[:count]

    def forget(self, request: Request) -> None:
        self._texts.pop(request, None)


class PlaceholderDrafter:
    """Proposes zeros to reserve room in the step. `DraftedBackend` replaces them with real draft tokens."""

    def __init__(self, draft_tokens: int) -> None:
        self._draft_tokens = draft_tokens

    def propose(self, request: Request, most_tokens: int) -> Sequence[int]:
        return [0] * min(most_tokens, self._draft_tokens)

    def forget(self, request: Request) -> None:
        pass
