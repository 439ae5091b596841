"""What each layer of a decoder is made of, read from its config."""

from dataclasses import dataclass
from typing import Any

from modelfleet.api.base import Json
from modelfleet.model.facts import UnsupportedModel
from modelfleet.model.families import FAMILIES
from modelfleet.model.keys import EXPERT_COUNT, HIDDEN, INTERMEDIATE, LAYER_COUNT, Config
from modelfleet.model.mixers import Mixer, read_mixer

_MOST_LAYERS = 2048
_KINDS = {
    name: kind
    for kind, names in {
        "full": "full_attention attention * deepseek_sparse_attention",
        "indexed": "indexed_attention minimax_m3_sparse",
        "compressed": "compressed_sparse_attention heavily_compressed_attention",
        "window": "sliding_attention chunked_attention",
        "state": "linear_attention mamba conv M",
        "both": "hybrid",
        "dense": "mlp -",
        "experts": "moe E",
    }.items()
    for name in names.split()
}
# The keys that some families give only to their windowed layers, or only to the others.
_WINDOW_KEYS = {
    "swa_num_attention_heads": "num_attention_heads",
    "swa_num_key_value_heads": "num_key_value_heads",
    "swa_head_dim": "head_dim",
    "swa_v_head_dim": "v_head_dim",
}
_FULL_KEYS = {"num_global_key_value_heads": "num_key_value_heads", "global_head_dim": "head_dim"}


@dataclass(frozen=True)
class AttentionShape:
    """The shape of a layer's attention."""

    count: int
    kv_count: int
    key_dim: int
    value_dim: int
    latent: int
    """With MLA, the values that stand for all of a token's keys and values."""


@dataclass(frozen=True)
class Layer:
    config: Config
    heads: AttentionShape | None = None
    """Absent if the layer doesn't attend."""
    windowed: bool = False
    borrows_kv: bool = False
    """Whether it attends to an earlier layer's keys and values, and keeps none of its own."""
    index_dim: int = 0
    """With sparse attention, the size of the extra key by which the layer picks the tokens to attend to."""
    compression: int | None = None
    """In a model that compresses its cache, the tokens that share an entry. With 0 it keeps only a window."""
    mixer: Mixer | None = None
    dense_width: int = 0
    routed: bool = False
    unknown_kind: str | None = None
    """The config's name for a kind of layer that is unknown, and is counted as full attention."""


def window_tokens(config: Config) -> int:
    tokens = config.size("sliding_window", "attention_chunk_size", "sliding_window_size", default=0)
    return 0 if config.get("use_sliding_window") is False else tokens


def read_heads(config: Config) -> AttentionShape:
    hidden = config.size(*HIDDEN)
    may_lack_heads = config.family.recurrent or config.get("model_type") not in FAMILIES
    count = config.size(
        "num_attention_heads_per_layer",
        "num_attention_heads",
        "n_head",
        "n_heads",
        "num_heads",
        default=max(1, hidden // 128) if may_lack_heads else None,
    )
    kv_count = config.size(
        "num_key_value_heads", "num_kv_heads", "multi_query_group_num", "num_attention_groups", default=count
    )
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_count = 1
    key_dim = config.size("head_dim", "attention_head_dim", "kv_channels", default=max(1, hidden // count))
    rank = config.size("kv_lora_rank", default=0)
    latent = rank and rank + config.size("qk_rope_head_dim", default=0)
    return AttentionShape(count, kv_count, key_dim, config.size("v_head_dim", default=key_dim), latent)


def dense_width(config: Config) -> int:
    """Return the inner size of a feed-forward block that has no experts."""
    keys = config.family.dense_width_key, "block_ff_dim", *INTERMEDIATE
    width = config.size(*keys, default=4 * config.size(*HIDDEN))
    if config.get("block_auto_adjust_ff_dim"):
        multiplier = config.get("block_ffn_dim_multiplier") or 1
        return _swiglu_width(width * multiplier, config.size("block_multiple_of", default=256))
    return width


def _swiglu_width(plain_width: float, multiple: int) -> int:
    """Return the width at which three matrices weigh as much as two of `plain_width`."""
    return -(-int(2 * plain_width / 3) // multiple) * multiple


def read_layers(config: Config) -> list[Layer]:
    listed = config.get("hybrid_override_pattern", "layer_types", "layers_block_type", "block_types") or []
    count = config.size(*LAYER_COUNT, default=len(listed) or None)
    if count > _MOST_LAYERS:
        raise UnsupportedModel(f"its config has {count} layers, and at most {_MOST_LAYERS} can be sized")
    first_borrower = count - config.size("num_kv_shared_layers", default=0)
    # A list that is shorter than the model is a pattern that repeats.
    return [
        _read_layer(config, index, listed[index % len(listed)] if listed else None, index >= first_borrower)
        for index in range(count)
    ]


def _read_layer(model: Config, index: int, name: Any, borrows_kv: bool) -> Layer:
    family = model.family
    implied = _implied_kind(model, index)
    kind = "both" if family.attends_beside_mixer else _KINDS.get(name) if name else implied
    mixer = read_mixer(model) if kind in ("state", "both") else None
    is_unknown = kind is None or (kind in ("state", "both") and mixer is None)
    kind = "full" if is_unknown else kind
    windowed = kind == "window" and window_tokens(model) > 0
    config = model.of_layer(index, _overrides(model, index, windowed))

    routed = _is_routed(config, index)
    dense = not routed or family.dense_beside_experts
    if family.one_block_a_layer:
        routed, dense = kind == "experts", kind == "dense" or is_unknown
    doubled = borrows_kv and config.get("use_double_wide_mlp")
    attends = kind not in ("state", "dense", "experts") and not config.get("no_attention")
    heads = read_heads(config) if attends else None
    compression = _compression(config, name)
    return Layer(
        config,
        heads,
        windowed and compression is None,
        borrows_kv,
        _index_dim(config, index, kind == "indexed" or compression == 4) if heads else 0,
        compression,
        mixer,
        dense_width(config) * (2 if doubled else 1) if dense and not config.get("no_feed_forward") else 0,
        routed,
        str(name or "recurrent") if is_unknown else None,
    )


def _implied_kind(config: Config, index: int) -> str:
    """Return a layer's kind by the keys that configs use in place of a list of layers."""
    if period := config.size("attn_layer_period", default=0):
        return "full" if index % period == config.size("attn_layer_offset", default=0) else "state"
    if period := config.size("full_attention_interval", default=0):
        return "state" if (index + 1) % period else "full"
    if linear := config.get("linear_attn_config"):
        return "state" if index + 1 in linear.get("kda_layers", ()) else "full"
    if attending := config.get("attn_type_list"):
        return "full" if attending[index] else "state"
    attending = config.get("attn_layer_indices", "full_attn_idxs")
    if attending is not None or config.family.recurrent:
        return "full" if index in (attending or ()) else "state"
    pattern = config.get("hybrid_layer_pattern", "sliding_window_pattern")
    if pattern and isinstance(pattern, list | str):
        return "window" if pattern[index % len(pattern)] in (1, "L") else "full"
    first = config.size("max_window_layers", default=0)
    if not config.family.windows:
        return "full"
    if period := config.size("sliding_window_pattern", default=0):
        return "window" if (index + 1) % period else "full"
    return "window" if index >= first else "full"


def _overrides(config: Config, index: int, windowed: bool) -> Json:
    """Return the values in which one layer differs from the rest of its model."""
    own_keys = _WINDOW_KEYS if windowed else _FULL_KEYS
    values = {key: value for own, key in own_keys.items() if (value := config.get(own))}
    if windowed:
        values |= config.get("attention_other_setting") or {}
    for number, own in (config.get("per_layer_config") or {}).items():
        if int(number) == index:
            values |= own
    if blocks := config.get("block_configs"):
        attention, feed_forward = blocks[index]["attention"], blocks[index]["ffn"]
        values |= {"no_attention": attention.get("no_op"), "no_feed_forward": feed_forward.get("no_op")}
        if group := attention.get("n_heads_in_group"):
            values["num_key_value_heads"] = config.size("num_attention_heads") // group
        plain_width = (feed_forward.get("ffn_mult") or 0) * config.size(*HIDDEN)
        values["intermediate_size"] = feed_forward.get("intermediate_size") or _swiglu_width(plain_width, 256)
    return values


def _compression(config: Config, name: Any) -> int | None:
    if config.get("compress_ratios"):
        return config.size("compress_ratios", default=0)
    rates = config.get("compress_rates")
    return Config(rates).size(str(name), default=0) if rates else None


def _index_dim(config: Config, index: int, is_listed: bool) -> int:
    if sparse := config.get("sparse_attention_config"):
        is_sparse = is_listed or sparse.get("sparse_attention_freq", {index: 0})[index]
        return Config(sparse).size("sparse_index_dim", default=128) if is_sparse else 0
    # A layer may reuse the tokens that an earlier one picked.
    if kinds := config.get("indexer_types", "index_topk_pattern"):
        picks = kinds[index] not in ("shared", "S")
    else:
        since = index + 1 - config.size("index_skip_topk_offset", default=2)
        picks = max(since, 0) % config.size("index_topk_freq", default=1) == 0
    dim = config.size("index_head_dim", default=0)
    return dim if picks and (is_listed or config.get("kv_lora_rank")) else 0


def _is_routed(config: Config, index: int) -> bool:
    if config.size(*EXPERT_COUNT, default=0) < 2 or config.get("enable_moe_block") is False:
        return False
    if kinds := config.get("mlp_layer_types"):
        return bool(kinds[index] != "dense")
    if isinstance(numbers := config.get("moe_layers_enum"), str):
        return str(index) in numbers.replace(" ", "").split(",")
    if isinstance(marks := config.get("moe_layer_freq"), list):
        return bool(marks[index])
    if period := config.size("expert_layer_period", default=0):
        return index % period == config.size("expert_layer_offset", default=0)
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", default=1)
    return (
        index >= config.size("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0)
        and index not in (config.get("mlp_only_layers") or ())
        and (index + 1) % step == 0
        and index % config.size("moe_layer_freq", default=1) == 0
    )
