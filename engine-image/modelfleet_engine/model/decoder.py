"""Finds each of the decoder's weights in a checkpoint, so that backends know no tensor names."""

from dataclasses import dataclass

from modelfleet_engine.footprint import Dimensions
from modelfleet_engine.model.checkpoint import Checkpoint, StoredTensor


@dataclass(frozen=True, kw_only=True)
class LayerWeights:
    attention_norm: StoredTensor
    query: StoredTensor
    key: StoredTensor
    value: StoredTensor
    attention_output: StoredTensor
    mlp_norm: StoredTensor
    gate: StoredTensor
    up: StoredTensor
    down: StoredTensor


@dataclass(frozen=True, kw_only=True)
class DecoderWeights:
    """Checked, but not yet read. Matrices are (outputs, inputs)."""

    embedding: StoredTensor
    layers: tuple[LayerWeights, ...]
    final_norm: StoredTensor
    head: StoredTensor | None  # None when tied to the embedding.


def locate_weights(checkpoint: Checkpoint, model: Dimensions) -> DecoderWeights:
    vocabulary = (model.vocab_size, model.hidden_size)
    return DecoderWeights(
        embedding=checkpoint.tensor("model.embed_tokens.weight", *vocabulary),
        layers=tuple(_locate_layer(checkpoint, model, index) for index in range(model.layers)),
        final_norm=checkpoint.tensor("model.norm.weight", model.hidden_size),
        head=None if model.tied_embeddings else checkpoint.tensor("lm_head.weight", *vocabulary),
    )


def _locate_layer(checkpoint: Checkpoint, model: Dimensions, index: int) -> LayerWeights:
    def weight(name: str, *shape: int) -> StoredTensor:
        return checkpoint.tensor(f"model.layers.{index}.{name}.weight", *shape)

    hidden, inner = model.hidden_size, model.intermediate_size
    query_size, kv_size = model.heads * model.head_dim, model.kv_heads * model.head_dim
    return LayerWeights(
        attention_norm=weight("input_layernorm", hidden),
        query=weight("self_attn.q_proj", query_size, hidden),
        key=weight("self_attn.k_proj", kv_size, hidden),
        value=weight("self_attn.v_proj", kv_size, hidden),
        attention_output=weight("self_attn.o_proj", hidden, query_size),
        mlp_norm=weight("post_attention_layernorm", hidden),
        gate=weight("mlp.gate_proj", inner, hidden),
        up=weight("mlp.up_proj", inner, hidden),
        down=weight("mlp.down_proj", hidden, inner),
    )
