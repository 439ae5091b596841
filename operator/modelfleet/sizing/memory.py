"""The bytes that a model's weights and KV cache take on each GPU of a replica."""

from dataclasses import dataclass

from modelfleet.model.facts import ModelFacts

_MXFP4_HIDDEN_TILE = 256
_MXFP4_WIDTH_TILE = 128
QUANTIZED_PARTS = ("attention", "key_value", "feed_forward", "experts", "latent")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def gpu_weights_bytes(model: ModelFacts, gpus: int, bytes_at_load: float | None = None) -> int:
    """Return the size of the weights on each GPU.

    `bytes_at_load` is the size of one weight if the engine quantises it while loading.
    """
    parts = model.weights_bytes
    if bytes_at_load and not model.quantization:
        packed = {name: int(getattr(model.parameters, name) * bytes_at_load) for name in QUANTIZED_PARTS}
        parts = parts.model_copy(update=packed)
    experts = float(parts.experts)
    if model.experts and model.quantization and model.quantization.method == "mxfp4":
        # MXFP4 kernels pad each GPU's share of an expert to whole tiles.
        width = ceil_div(model.experts.width, gpus)
        padded = round_up(width, _MXFP4_WIDTH_TILE) * round_up(model.hidden_size, _MXFP4_HIDDEN_TILE)
        experts *= padded / (width * model.hidden_size)
    split = parts.embedding + parts.attention + parts.feed_forward + parts.encoder + experts
    # The rotary table is built while loading, and engines count it with the weights.
    rotary = (model.context_tokens or 0) * model.head_dim * 2 if not model.state_layers else 0
    whole = parts.latent + parts.replicated + rotary
    return int(split / gpus + parts.key_value / min(gpus, model.kv_heads) + whole)


@dataclass(frozen=True)
class KvLayout:
    """The memory that a sequence takes from the KV cache, on each GPU."""

    page_tokens: int
    full_bytes: int
    """The size of one token, summed over the layers that keep every token."""
    window_bytes: int = 0
    """The size of one token, summed over the layers that keep a sliding window."""
    window_tokens: int = 0
    state_bytes: int = 0
    """The size of one sequence's state, summed over the recurrent layers."""
    step_bytes: int = 0
    """The size of one token of a step under way, in the layers that compress it afterwards."""

    @property
    def token_bytes(self) -> int:
        return self.full_bytes + self.window_bytes

    def sequence_bytes(self, tokens: int, step_tokens: int = 0) -> int:
        """Return the size of a sequence of this many tokens, in whole pages.

        A sliding window also keeps the tokens of a step under way, and may straddle one more page.
        """
        window = round_up(self.window_tokens + step_tokens, self.page_tokens) + self.page_tokens
        kept = round_up(tokens, self.page_tokens)
        passing = min(kept, window) * self.window_bytes + min(kept, step_tokens) * self.step_bytes
        return kept * self.full_bytes + passing + self.state_bytes


def gpu_cache(model: ModelFacts, gpus: int, element_bytes: int, page_tokens: int) -> KvLayout:
    """Return the layout for an engine that takes every kind of layer's pages from one pool, as vLLM does."""
    full_bytes, window_bytes = (token_bytes(model, gpus, element_bytes, each) for each in (False, True))
    full, window, state = _in_equal_groups(model.full_layers, model.window_layers, model.state_layers)
    state_bytes = ceil_div(model.state_bytes, gpus)
    if state and full + window:
        # Pages are all one size, so attention's grow until one holds a recurrent layer's state.
        layer_bytes = ceil_div(full_bytes + window_bytes, model.full_layers + model.window_layers)
        page_tokens = round_up(ceil_div(state_bytes, layer_bytes), page_tokens)
        state_bytes = page_tokens * layer_bytes
    draft_bytes = gpu_cache(model.draft, gpus, element_bytes, page_tokens).token_bytes if model.draft else 0
    return KvLayout(
        page_tokens,
        full_bytes * full // (model.full_layers or 1) + draft_bytes,
        window_bytes * window // (model.window_layers or 1),
        model.window_tokens,
        state * state_bytes + (model.recent_bytes or 0),
        model.recent_token_bytes or 0,
    )


def token_bytes(model: ModelFacts, gpus: int, element_bytes: int, windowed: bool) -> int:
    """Return one token's size on each GPU, summed over the windowed layers or over the others.

    Heads are repeated once GPUs outnumber them.
    """
    return sum(
        cache.layers
        * ceil_div(cache.heads, gpus)
        * (cache.fp8_head_bytes if element_bytes == 1 else cache.head_bytes * element_bytes // 2)
        // cache.tokens_per_entry
        for cache in model.layer_caches
        if cache.windowed == windowed
    )


def _in_equal_groups(*counts: int) -> list[int]:
    """Pad each kind's count of layers to whole groups, since layers share pages in groups of one size."""
    fewest, most = min(filter(None, counts), default=1), max(counts)
    group = most if fewest <= most < 1.5 * fewest else fewest
    return [round_up(count, group) for count in counts]


def rule_of_thumb_bytes(
    parameters: int, weight_bits: float, kv_bytes_per_token: int = 0, tokens: int = 0, slack: float = 1.15
) -> int:
    """Return the usual estimate, weights plus KV cache plus 15%, which a plan shows beside its own."""
    return round((parameters * weight_bits / 8 + tokens * kv_bytes_per_token) * slack)
