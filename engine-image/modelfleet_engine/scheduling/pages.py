"""Which pages of the KV cache are in use."""

from modelfleet_engine.footprint import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    def __init__(self, total_pages: int) -> None:
        self.total_pages = total_pages
        # A stack, so that a light load keeps to the few pages that are already resident.
        self._free = list(reversed(range(total_pages)))

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def grow(self, pages: list[int], tokens: int) -> bool:
        """Extends `pages` to hold `tokens`, or changes nothing and returns False."""
        missing = pages_for(tokens) - len(pages)
        if missing > len(self._free):
            return False
        pages.extend(self._free.pop() for _ in range(missing))
        return True

    def release(self, pages: list[int]) -> None:
        self._free.extend(reversed(pages))
        pages.clear()
