"""All that the engine asks of a backend."""

from collections.abc import Sequence
from typing import Protocol

from modelfleet_engine.scheduling.step import Chunk


class Backend(Protocol):
    """Owns the weights, the KV cache's memory and sampling. One thread calls it at a time."""

    @property
    def kv_pages(self) -> int:
        """How many pages the cache has. The scheduler hands out their numbers, from 0."""

    @property
    def kv_cache_dtype(self) -> str: ...

    def step(self, chunks: Sequence[Chunk]) -> list[int | None]:
        """Computes a ragged batch, and returns the next token of each chunk that has `sampling`.

        None fails that chunk's request alone. An exception means that the backend is broken for good.
        """

    def close(self) -> None: ...
