"""The operations of a forward pass, and the tensors that they take."""

from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class PackedMatrix:
    """Quantised weights: (code - zero) x scale, with a zero and a scale for each group of columns."""

    kind: Literal["int4", "int8", "fp8"]
    codes: Tensor
    """uint8, (rows, bytes). At 4 bits, byte j of a block has its column j low and column j + 64 high."""
    scales: Tensor
    """(groups, rows)."""
    zeros: Tensor | None
    """As `scales`, and whole numbers. None stands for 128 with int8, and for 0 with fp8."""
    group_columns: int
    """A power of two, or a multiple of `PACKED_COLUMNS`."""

    @property
    def columns(self) -> int:
        return self.codes.shape[1] * (2 if self.kind == "int4" else 1)


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor
    """(pages, KV heads, tokens a page, head size)."""
    values: Tensor
    key_scales: Tensor | None = None
    """(pages, KV heads, tokens a page), for an int8 cache."""
    value_scales: Tensor | None = None


@dataclass(frozen=True)
class Batch:
    """A step's inputs, all int32. The tokens of short chunks come first, then padding or long chunks.

    A tile is a few consecutive tokens of one chunk, which attend together. Its row holds its first
    token's index, its token count (0 for padding), its first position and its offset into `pages`.
    """

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    """Where each token's key and value go: page x tokens a page + offset. -1 for padding."""
    short_tiles: Tensor
    long_tiles: Tensor
    pages: Tensor
    short_tokens: int


@dataclass(frozen=True)
class Rotation:
    """Of each token's position: (tokens, half the head size), in float32."""

    cos: Tensor
    sin: Tensor


@dataclass(frozen=True)
class HeadNorms:
    query: Tensor
    key: Tensor
    epsilon: float


class Operations(Protocol):
    def tile_tokens(self, heads_per_kv_head: int, head_dim: int) -> tuple[int, int]:
        """The most tokens in a short tile, and in a long one."""

    def add_and_normalise(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Adds to the float32 `residual` in place, and returns its RMS norm in the dtype of `update`."""

    def rotate_and_store(
        self, qkv: Tensor, rotation: Rotation, norms: HeadNorms | None, slots: Tensor, cache: LayerCache
    ) -> Tensor:
        """Writes keys and values to the cache, and returns the queries: (tokens, heads, head size)."""

    def attend(self, queries: Tensor, cache: LayerCache, batch: Batch, window_tokens: int) -> None:
        """Replaces each query by its result. A token sees `window_tokens`, counting itself."""

    def gate(self, gate_up: Tensor) -> Tensor:
        """SiLU of the left half, times the right half."""

    def multiply(self, inputs: Tensor, matrix: PackedMatrix) -> Tensor:
        """`inputs` times the matrix's transpose. The matrix's columns past those of `inputs` are padding."""
