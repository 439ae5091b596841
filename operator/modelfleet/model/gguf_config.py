"""Translates a GGUF file's metadata into the keys of a `config.json`."""

from modelfleet.api.base import Json
from modelfleet.model.families import FAMILIES, Family, model_type_of

_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.key_length_swa": "swa_head_dim",
    "attention.value_length_swa": "swa_v_head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.indexer.key_length": "index_head_dim",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "ssm.conv_kernel": "conv_kernel",
    "ssm.inner_size": "mamba_d_ssm",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "kda.head_dim": "linear_head_dim",
    "shortconv.l_cache": "conv_L_cache",
}
_MIXER_KEYS = ("mamba_d_state", "linear_head_dim", "conv_L_cache")
# These change only the weights, which the file's tensors give exactly.
_WEIGHT_KEYS = ("expert", "moe_", "leading_dense", "attention.q_lora_rank", "vocab_size")


def config_of_gguf(metadata: Json) -> Json:
    """Return the config that a header stands for. Unknown keys keep their names, for a warning to list."""
    kind = str(metadata.get("general.architecture"))[:40]
    own = {
        key.removeprefix(f"{kind}."): value for key, value in metadata.items() if key.startswith(f"{kind}.")
    }
    model_type = model_type_of(kind) or kind
    config: Json = {key: own.pop(name) for name, key in _CONFIG_KEYS.items() if name in own} | {
        "architectures": [f"{kind.capitalize()}ForCausalLM"],
        "model_type": model_type,
        "vocab_size": own.get("vocab_size") or metadata.get("tokenizer.ggml.tokens"),
        # The header gives each layer's own sizes, which no default of a family may override.
        "global_head_dim": None,
        "swa_num_key_value_heads": None,
    }
    if config.setdefault("num_nextn_predict_layers", 0):
        config["num_hidden_layers"] -= config["num_nextn_predict_layers"]
    steps = own.pop("ssm.time_step_rank", None)
    config["mamba_n_heads"] = steps if config.get("mamba_n_groups") else None
    if "linear_head_dim" in config:
        config["linear_num_heads"] = config["num_attention_heads"]
    rank = own.pop("attention.kv_lora_rank", None)
    # Without the MLA lengths, llama.cpp keeps every head's keys and values in full.
    if rank and (key_dim := own.pop("attention.key_length_mla", None)):
        config |= {"kv_lora_rank": rank, "qk_rope_head_dim": config["head_dim"] - rank, "head_dim": key_dim}
    config["layer_types"] = _layer_types(config, FAMILIES.get(model_type, Family()))
    return {key: value for key, value in own.items() if not key.startswith(_WEIGHT_KEYS)} | config


def _layer_types(config: Json, family: Family) -> list[str] | None:
    """Name each layer's kind if the header marks those that don't attend, by giving them no KV heads."""
    kv_heads, widths = config.get("num_key_value_heads"), config.get("intermediate_size")
    if not isinstance(kv_heads, list) or all(kv_heads):
        return ["attention"] if kv_heads and family.recurrent else None
    windows = config.get("sliding_window_pattern")
    kinds = []
    for index, heads in enumerate(kv_heads):
        if heads:
            kinds.append("sliding_attention" if isinstance(windows, list) and windows[index] else "attention")
        elif family.one_block_a_layer and isinstance(widths, list) and widths[index]:
            kinds.append("moe" if config.get("num_experts") else "mlp")
        else:
            kinds.append("mamba" if any(map(config.get, _MIXER_KEYS)) else "mlp")
    return kinds
