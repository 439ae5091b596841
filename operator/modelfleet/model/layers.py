"""What each layer of a decoder is made of, read from its config."""

from dataclasses import dataclass

from modelfleet.model.facts import UnsupportedModel
from modelfleet.model.families import Config

EXPERT_COUNT = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_MOST_LAYERS = 2048
_MIXERS = {
    "full_attention": "full",
    "attention": "full",
    "*": "full",
    "sliding_attention": "window",
    "chunked_attention": "window",
    "linear_attention": "state",
    "mamba": "state",
    "M": "state",
    "hybrid": "both",
    "mlp": "dense",
    "-": "dense",
    "moe": "experts",
    "E": "experts",
}


@dataclass(frozen=True)
class Layer:
    attends: bool
    windowed: bool
    recurrent: bool
    dense: bool
    routed: bool


@dataclass(frozen=True)
class Mixer:
    """The size of one recurrent layer, such as Mamba's."""

    parameters: int
    state_bytes: int


def window_tokens(config: Config) -> int:
    if config.get("use_sliding_window") is False:
        return 0
    return config.size("sliding_window", "attention_chunk_size", default=0)


def read_layers(config: Config) -> list[Layer]:
    listed = config.get("hybrid_override_pattern", "layer_types", "layers_block_type") or []
    count = config.size("num_hidden_layers", "n_layer", "num_layers", "n_layers", default=len(listed) or None)
    if count > _MOST_LAYERS or 0 < len(listed) < count:
        raise UnsupportedModel(f"its config's layers don't add up to {count}")
    if unknown := [kind for kind in listed if kind not in _MIXERS]:
        raise UnsupportedModel(f"it has layers of the kind {str(unknown[0])[:40]!r}, whose memory is unknown")
    model_type = config.get("model_type")
    # These have one block a layer, where the others pair a mixer with a feed-forward block.
    paired = model_type not in ("nemotron_h", "mamba", "mamba2", "falcon_mamba")
    layers = []
    for index in range(count):
        kind = _MIXERS[listed[index]] if listed else _implied_kind(config, index)
        kind = "both" if model_type == "falcon_h1" else kind
        routed = _is_routed(config, index) if paired else kind == "experts"
        layers.append(
            Layer(
                attends=kind in ("full", "window", "both"),
                windowed=kind == "window" and window_tokens(config) > 0,
                recurrent=kind in ("state", "both"),
                dense=not routed if paired else kind == "dense",
                routed=routed,
            )
        )
    return layers


def _implied_kind(config: Config, index: int) -> str:
    if period := config.size("attn_layer_period", default=0):
        return "full" if index % period == config.size("attn_layer_offset", default=0) else "state"
    if period := config.size("full_attention_interval", default=0):
        return "state" if (index + 1) % period else "full"
    if config.family.mixer:
        return "full" if index in (config.get("attn_layer_indices") or ()) else "state"
    if not config.family.windows:
        return "full"
    if period := config.size("sliding_window_pattern", default=0):
        return "window" if (index + 1) % period else "full"
    return "window" if index >= config.size("max_window_layers", default=0) else "full"


def _is_routed(config: Config, index: int) -> bool:
    if config.size(*EXPERT_COUNT, default=0) < 2:
        return False
    if kinds := config.get("mlp_layer_types"):
        return bool(kinds[index] != "dense")
    if period := config.size("expert_layer_period", default=0):
        return index % period == config.size("expert_layer_offset", default=0)
    return (
        index >= config.size("first_k_dense_replace", "num_dense_layers", default=0)
        and index not in (config.get("mlp_only_layers") or ())
        and (index + 1) % config.size("decoder_sparse_step", "interleave_moe_layer_step", default=1) == 0
        and index % config.size("moe_layer_freq", default=1) == 0
    )


def read_mixer(config: Config, hidden: int) -> Mixer:
    if config.family.mixer is None:
        raise UnsupportedModel("it has recurrent layers of a kind whose state is unknown")
    in_float32 = config.get("mamba_ssm_cache_dtype", "mamba_ssm_dtype") == "float32"
    element_bytes = 4 if in_float32 else 2
    kernel = config.size("mamba_d_conv", "conv_kernel", "linear_conv_kernel_dim", default=4)

    def mixer(projections: int, convolved: int, state: int) -> Mixer:
        return Mixer(projections + convolved * kernel, 2 * convolved * (kernel - 1) + state * element_bytes)

    if config.family.mixer == "delta":
        key_dim, heads = config.size("linear_key_head_dim"), config.size("linear_num_value_heads")
        keys = config.size("linear_num_key_heads") * key_dim
        values = heads * config.size("linear_value_head_dim")
        return mixer(hidden * (2 * keys + 3 * values + 2 * heads), 2 * keys + values, values * key_dim)

    state = config.size("mamba_d_state", "ssm_state_size", "state_size")
    inner = config.size("mamba_d_ssm", default=0) or (
        config.size("mamba_num_heads", default=0) * config.size("mamba_head_dim", default=0)
        or hidden * config.size("mamba_expand", "expand", default=2)
    )
    if config.family.mixer == "mamba":
        rank = config.size("mamba_dt_rank", "time_step_rank", default=-(-hidden // 16))
        return mixer(inner * (3 * hidden + 2 * rank + 3 * state), inner, inner * state)
    convolved = inner + 2 * state * config.size("mamba_n_groups", "n_groups", default=1)
    heads = config.size("mamba_n_heads", "mamba_num_heads", "num_heads")
    return mixer(hidden * (2 * inner + convolved + heads), convolved, inner * state)
