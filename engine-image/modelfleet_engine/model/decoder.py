"""Finds each of the decoder's weights in a checkpoint, so that backends know no tensor names."""

from dataclasses import dataclass

from modelfleet_engine.model.checkpoint import Checkpoint, StoredTensor
from modelfleet_engine.model.quantized import QuantizedMatrix, locate_quantized
from modelfleet_engine.spec.footprint import Dimensions


@dataclass(frozen=True)
class Linear:
    weight: StoredTensor | QuantizedMatrix  # (outputs, inputs)
    bias: StoredTensor | None = None


@dataclass(frozen=True, kw_only=True)
class LayerWeights:
    attention_norm: StoredTensor
    query: Linear
    key: Linear
    value: Linear
    query_norm: StoredTensor | None  # These two are RMS norms of each head, before its rotation.
    key_norm: StoredTensor | None
    attention_output: Linear
    mlp_norm: StoredTensor
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True, kw_only=True)
class DecoderWeights:
    """Locates all of a decoder's weights. Their shapes are checked, but their values are not yet read."""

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
    def norm(name: str, size: int) -> StoredTensor:
        return checkpoint.tensor(f"model.layers.{index}.{name}.weight", size)

    def linear(name: str, rows: int, columns: int, has_bias: bool) -> Linear:
        module, scheme = f"model.layers.{index}.{name}", model.checkpoint_quantization
        quantized = locate_quantized(checkpoint, module, rows, columns, scheme) if scheme else None
        return Linear(
            quantized or checkpoint.tensor(f"{module}.weight", rows, columns),
            checkpoint.tensor(f"{module}.bias", rows) if has_bias else None,
        )

    hidden, inner = model.hidden_size, model.intermediate_size
    query_size, kv_size = model.heads * model.head_dim, model.kv_heads * model.head_dim
    return LayerWeights(
        attention_norm=norm("input_layernorm", hidden),
        query=linear("self_attn.q_proj", query_size, hidden, model.qkv_bias),
        key=linear("self_attn.k_proj", kv_size, hidden, model.qkv_bias),
        value=linear("self_attn.v_proj", kv_size, hidden, model.qkv_bias),
        query_norm=norm("self_attn.q_norm", model.head_dim) if model.qk_norm else None,
        key_norm=norm("self_attn.k_norm", model.head_dim) if model.qk_norm else None,
        attention_output=linear("self_attn.o_proj", hidden, query_size, model.attention_output_bias),
        mlp_norm=norm("post_attention_layernorm", hidden),
        gate=linear("mlp.gate_proj", inner, hidden, model.mlp_bias),
        up=linear("mlp.up_proj", inner, hidden, model.mlp_bias),
        down=linear("mlp.down_proj", hidden, inner, model.mlp_bias),
    )
