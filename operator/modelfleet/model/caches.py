"""What each layer keeps of a sequence, as vLLM stores it."""

from collections import Counter
from collections.abc import Iterator

from modelfleet.model.facts import CachedLayers
from modelfleet.model.layers import AttentionShape, Layer, window_tokens

_SCALED_VALUES = 128
"""The FP8 values that share one 4-byte scale."""
_WINDOW_PAGE_TOKENS = 64


def read_caches(layers: list[Layer]) -> list[CachedLayers]:
    """List each kind of cache once, with the number of layers that have it."""
    counted = Counter(cache for layer in layers for cache in _caches(layer))
    return [cache.model_copy(update={"layers": count}) for cache, count in counted.items()]


def _caches(layer: Layer) -> Iterator[CachedLayers]:
    heads = layer.heads
    if heads is None or layer.borrows_kv or layer.compression == 0:
        return
    tokens = layer.compression or 1
    if layer.compression:
        yield _fixed(_compressed_entry_bytes(layer, heads), tokens)
    elif heads.latent:
        packed = _sparse_latent_fp8_bytes(layer, heads) if layer.config.get("index_topk") else heads.latent
        yield CachedLayers(head_bytes=2 * heads.latent, fp8_head_bytes=packed, windowed=layer.windowed)
    else:
        values = heads.key_dim + heads.value_dim
        yield CachedLayers(
            heads=heads.kv_count, head_bytes=2 * values, fp8_head_bytes=values, windowed=layer.windowed
        )
    if dim := layer.index_dim:
        # DeepSeek's indexer keeps its keys in FP8, and MiniMax's at 16 bits.
        yield _fixed(_scaled_fp8_bytes(dim) if heads.latent or layer.compression else 2 * dim, tokens)


def _fixed(entry_bytes: int, tokens: int) -> CachedLayers:
    return CachedLayers(head_bytes=entry_bytes, fp8_head_bytes=entry_bytes, tokens_per_entry=tokens)


def _scaled_fp8_bytes(values: int) -> int:
    return values + 4 * (values // _SCALED_VALUES)


def _sparse_latent_fp8_bytes(layer: Layer, heads: AttentionShape) -> int:
    """Return the size of a latent for the sparse kernels, which leave its rotary part at 16 bits."""
    rotary = layer.config.size("qk_rope_head_dim", default=0)
    return _scaled_fp8_bytes(heads.latent - rotary) + 2 * rotary


def _compressed_entry_bytes(layer: Layer, heads: AttentionShape) -> int:
    """Return the size of an entry that is both key and value: FP8, a 16-bit rotary part, and 8 scales."""
    return heads.key_dim + layer.config.size("qk_rope_head_dim", default=64) + 8


def compressor_overlap(layer: Layer) -> int:
    """Return how many entries each token is compressed into."""
    return 2 if layer.compression == 4 else 1


def recent_tokens_bytes(layers: list[Layer]) -> tuple[int, int]:
    """Return what compressing layers keep of the newest tokens: for each token of a step, and between steps.

    They keep a window of whole entries, and in float32 the values and scores that are not yet compressed.
    """
    token_bytes = sequence_bytes = 0
    for layer in layers:
        if layer.heads and layer.compression is not None:
            entry = _compressed_entry_bytes(layer, layer.heads)
            overlap = compressor_overlap(layer)
            pending = 8 * overlap * (layer.heads.key_dim + layer.index_dim) if layer.compression else 0
            token_bytes += entry + pending
            sequence_bytes += entry * (window_tokens(layer.config) + _WINDOW_PAGE_TOKENS)
            sequence_bytes += pending * overlap * layer.compression
    return token_bytes, sequence_bytes
