"""The weights' true size, from the tensors that a checkpoint's headers list."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from modelfleet.model.facts import ModelFacts, Parts

# The first that matches a tensor's name decides its part. GGUF's names are here too.
_PARTS = tuple(
    (part, re.compile(pattern))
    for part, pattern in (
        ("encoder", r"vision|visual|audio|projector|mlp1\."),
        ("replicated", r"norm|ln_|router|\.gate\.|ffn_gate_inp|wpe\.|embed_positions"),
        ("embedding", r"embed|lm_head|wte\.|token_embd|^output\."),
        ("latent", r"q_a_proj|kv_a_proj|attn_q_a\.|attn_kv_a"),
        ("key_value", r"[._][kv]_proj|attn_[kv]\."),
        ("experts", r"\.experts\.|_exps|block_sparse_moe\."),
        ("feed_forward", r"mlp|feed_forward|ffn|\.fc\d"),
    )
)
_LAYER = re.compile(r"^(?:model\.layers|blk)\.(\d+)\.")
# Prediction heads for speculation, and buffers that old exporters saved.
_NOT_LOADED = re.compile(r"(^|\.)mtp|inv_freq|\.(attn|attention)\.(masked_)?bias$")


@dataclass(frozen=True)
class Tensor:
    name: str
    elements: int
    loaded_bytes: int
    stored_bytes: int


def with_tensors(model: ModelFacts, tensors: Iterable[Tensor]) -> ModelFacts:
    """Replace the weights' size that the config implies with the sum of the checkpoint's tensors."""
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    listed = list(tensors)
    tied_copy = model.tied_embeddings and any("embed_tokens" in tensor.name for tensor in listed)
    for tensor in listed:
        layer = _LAYER.match(tensor.name)
        if _NOT_LOADED.search(tensor.name) or (layer and int(layer[1]) >= model.layers):
            continue
        if tied_copy and tensor.name.endswith("lm_head.weight"):
            continue
        part = next((part for part, pattern in _PARTS if pattern.search(tensor.name)), "attention")
        sizes[part] += tensor.loaded_bytes
        counts[part] += tensor.elements
    # Far less than the config implies means an adapter, or some of the shards: the config is safer.
    if sizes.total() < model.weights_bytes.total * (0.05 if model.estimates else 0.5):
        return model
    # Packed integers hold several weights each, so only a plain checkpoint's elements are its parameters.
    counted = not model.quantization or model.file_format == "gguf"
    return model.model_copy(
        update={
            "weights_bytes": Parts(**sizes),
            "parameters": Parts(**counts) if counted else model.parameters,
            "weights_measured": True,
        }
    )
