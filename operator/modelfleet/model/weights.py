"""Lists the weight matrices that a config implies."""

from collections.abc import Iterator
from typing import NamedTuple

from modelfleet.api.base import Json
from modelfleet.model.caches import compressor_overlap
from modelfleet.model.facts import Experts
from modelfleet.model.families import TOWERS
from modelfleet.model.keys import CONTEXT, EXPERT_COUNT, HIDDEN, INTERMEDIATE, Config
from modelfleet.model.layers import AttentionShape, Layer


class WeightMatrix(NamedTuple):
    """One matrix, or the same matrix of all a layer's experts."""

    part: str
    """The field of `Parts` that it counts toward."""
    parameters: int
    module: str | None = None
    """Its name in the checkpoint, if quantisers may pack it."""


def read_experts(config: Config) -> Experts:
    count = config.size(*EXPERT_COUNT)
    active = config.size(
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_k",
        "moe_topk",
        "moe_top_k",
        default=count,
    )
    width = config.size(
        "moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", *INTERMEDIATE
    )
    return Experts(count=count, active=min(active, count), width=width)


def outer_matrices(config: Config, vocab: int, layers: int, has_head: bool) -> Iterator[WeightMatrix]:
    """Yield the weights before the first layer and after the last."""
    hidden = config.size(*HIDDEN)
    yield WeightMatrix("embedding", vocab * hidden)
    if has_head:
        yield WeightMatrix("embedding", vocab * hidden, "lm_head")
    yield WeightMatrix("replicated", hidden)
    if config.family.learned_positions:
        yield WeightMatrix("replicated", config.size(*CONTEXT) * hidden)
    if per_layer := config.size("hidden_size_per_layer_input", default=0):
        own_vocab = config.size("vocab_size_per_layer_input", default=vocab)
        yield WeightMatrix("embedding", own_vocab * layers * per_layer)
        yield WeightMatrix("replicated", 3 * hidden * layers * per_layer)


def layer_matrices(layer: Layer, path: str) -> Iterator[WeightMatrix]:
    """Yield the weights of the layer that the checkpoint keeps under `path`."""
    config, mixer = layer.config, layer.mixer
    hidden, names = config.size(*HIDDEN), config.family.modules
    blocks = {
        "self_attn": _attention(layer, layer.heads, hidden) if layer.heads else (),
        "linear_attn": [WeightMatrix("attention", count, name) for name, count in mixer.projections.items()]
        if mixer
        else (),
        "mlp": _feed_forward(config, "feed_forward", hidden * layer.dense_width, ""),
        "moe": _experts(config, hidden) if layer.routed else (),
    }
    for block, matrices in blocks.items():
        name = names.get(block, "mlp" if block == "moe" else block)
        for part, count, module in matrices:
            yield WeightMatrix(part, count, module and f"{path}.{name}.{module}")
    if mixer:
        yield WeightMatrix("attention", mixer.other_parameters)
    # Hyper-connections mix several residual streams before each of the two blocks.
    streams = config.size("hc_mult", default=0)
    yield WeightMatrix("replicated", 2 * hidden * (1 + (2 + streams) * streams**2))


def _attention(layer: Layer, heads: AttentionShape, hidden: int) -> Iterator[WeightMatrix]:
    config = layer.config
    query_rank = config.size("q_lora_rank", default=0)
    if layer.index_dim:
        sparse = config.get("sparse_attention_config") or {}
        index_heads = config.size(
            "index_n_heads", default=Config(sparse).size("sparse_num_index_heads", default=1)
        )
        yield WeightMatrix("latent", (query_rank or hidden) * index_heads * layer.index_dim, "indexer.wq_b")
        yield WeightMatrix("replicated", hidden * (layer.index_dim + index_heads))
    if layer.compression is not None:
        yield from _compressed_attention(layer, heads, hidden, query_rank)
        return
    outputs = hidden * heads.count * heads.value_dim
    yield WeightMatrix("attention", outputs, "o_proj")
    gates = "attn_output_gate", "attention_output_gate", "mla_use_output_gate"
    if config.get(*gates) or config.family.gated_attention:
        yield WeightMatrix("attention", outputs, "q_proj")
    if heads.latent:
        plain = config.size("qk_nope_head_dim", default=heads.key_dim)
        query = config.size("qk_head_dim", default=plain + config.size("qk_rope_head_dim", default=0))
        yield WeightMatrix("latent", hidden * query_rank, "q_a_proj")
        yield WeightMatrix("latent", hidden * heads.latent, "kv_a_proj_with_mqa")
        yield WeightMatrix("attention", heads.count * (query_rank or hidden) * query, "q_b_proj")
        yield WeightMatrix(
            "attention", heads.count * config.size("kv_lora_rank") * (plain + heads.value_dim), "kv_b_proj"
        )
        return
    yield WeightMatrix("attention", hidden * heads.count * heads.key_dim, "q_proj")
    if not layer.borrows_kv:
        yield WeightMatrix("key_value", hidden * heads.kv_count * heads.key_dim, "k_proj")
        if layer.windowed or not config.get("attention_k_eq_v"):
            yield WeightMatrix("key_value", hidden * heads.kv_count * heads.value_dim, "v_proj")


def _compressed_attention(
    layer: Layer, heads: AttentionShape, hidden: int, query_rank: int
) -> Iterator[WeightMatrix]:
    config, width = layer.config, heads.count * heads.key_dim
    yield WeightMatrix("latent", hidden * query_rank, "wq_a")
    yield WeightMatrix("latent", hidden * heads.key_dim, "wkv")
    yield WeightMatrix("attention", (query_rank or hidden) * width, "wq_b")
    output_rank = config.size("o_lora_rank", default=hidden)
    yield WeightMatrix("attention", width * output_rank, "wo_a")
    yield WeightMatrix("attention", config.size("o_groups", default=0) * output_rank * hidden, "wo_b")
    if layer.compression:
        yield WeightMatrix(
            "replicated", 2 * compressor_overlap(layer) * hidden * (heads.key_dim + layer.index_dim)
        )


def _feed_forward(config: Config, part: str, parameters: int, path: str) -> Iterator[WeightMatrix]:
    for name in ("up_proj", "down_proj", "gate_proj")[: config.family.mlp_matrices] if parameters else ():
        yield WeightMatrix(part, parameters, path + name)


def _experts(config: Config, hidden: int) -> Iterator[WeightMatrix]:
    experts = read_experts(config)
    shared = config.size(
        "n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts", default=0
    )
    shared_width = config.size(
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "share_expert_dim",
        default=experts.width * shared,
    )
    # Routed experts may work in a narrower space than the rest of the model.
    if narrowed := config.size("moe_latent_size", "routed_expert_hidden_size", default=0):
        yield WeightMatrix("replicated", 2 * hidden * narrowed)
    yield from _feed_forward(
        config, "experts", (narrowed or hidden) * experts.width * experts.count, "experts.0."
    )
    yield from _feed_forward(config, "feed_forward", hidden * shared_width, "shared_experts.")
    yield WeightMatrix("replicated", hidden * experts.count)


def tower_parameters(values: Json, text_hidden: int) -> int:
    """Count the parameters of a vision or audio tower and its projectors. Missing sizes are a ViT-L's."""
    gated = TOWERS.get(str(values.get("model_type")))
    tower = Config(values, gated)
    width = tower.size("embed_dim", "vt_hidden_size", *HIDDEN, "width", default=1024)
    inner_keys = tower.family.dense_width_key, "vt_intermediate_size", *INTERMEDIATE, "encoder_ffn_dim"
    inner = tower.size(*inner_keys, default=4 * width)
    depth = tower.size("num_hidden_layers", "vt_num_hidden_layers", "depth", "encoder_layers", default=24)
    matrices = 3 if gated or tower.get("hidden_act") == "silu" else 2
    layer = width * (4 * tower.size("qkv_hidden_size", default=width) + matrices * inner)
    merged = width * tower.size("spatial_merge_size", "merge_kernel_size", default=1) ** 2
    projectors = 1 + len(tower.get("deepstack_visual_indexes") or ())
    positions = 2 * tower.size("position_embedding_size", default=0) * width
    return depth * layer + projectors * merged * (merged + text_hidden) + positions
