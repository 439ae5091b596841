"""A checkpoint's facts from its config in any of the forms that publishers use, and from its name."""

import re
from typing import Literal

from modelfleet.api.base import Json
from modelfleet.model.config import facts_from_config
from modelfleet.model.facts import EagleHead, ModelFacts, Task
from modelfleet.model.tasks import task_in_name, with_task

# transformers has its own code for these types, and ignores the copy that their publishers still ship.
_BUILT_IN_TYPES = (
    *("dbrx", "deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "falcon", "jamba", "llama"),
    *(
        "minimax_m2",
        "mistral",
        "mixtral",
        "nemotron_h",
        "phi",
        "phi3",
        "phimoe",
        "qwen2",
        "qwen3",
        "stablelm",
    ),
)
_MISTRAL_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "tied_embeddings": "tie_word_embeddings",
    "vision_encoder": "vision_config",
    "num_experts": "n_routed_experts",
    "expert_hidden_dim": "moe_intermediate_size",
    "num_shared_experts": "n_shared_experts",
    "route_every_n": "moe_layer_freq",
}
_MISTRAL_CONTEXT = 128_000


def checkpoint_facts(config: Json, name: str, task: Task | None = None) -> ModelFacts:
    """Work out the facts of the model called `name`. Raises UnsupportedModel if it can't be sized.

    `config` is a `config.json`, an EAGLE head's config or Mistral's `params.json`. Pass `task` if the model's
    other files show what it is for.
    """
    if "dim" in config and "architectures" not in config:
        facts = facts_from_config(_from_mistral_params(config), task)
        return facts.model_copy(update={"file_format": "mistral", "has_mistral_files": True})
    if head := _eagle_head(config):
        return head
    facts = facts_from_config(config, task)
    if facts.task == "generate" and (named := task_in_name(name)):
        facts = with_task(facts, named)
    return facts.model_copy(update={"own_code": _own_code(config, facts.architecture)})


def _own_code(config: Json, architecture: str) -> Literal["needed", "optional"] | None:
    """Say whether a config names Python code of the model's own, and whether an engine can do without it."""
    if not config.get("auto_map"):
        return None
    kind = str(config.get("model_type"))
    # Custom code often keeps the type of the family that it was forked from.
    is_plain = re.fullmatch(rf"{re.escape(kind.replace('_', ''))}(For\w+|Model)", architecture, re.IGNORECASE)
    return "optional" if kind in _BUILT_IN_TYPES and is_plain else "needed"


def _from_mistral_params(params: Json) -> Json:
    """Rewrite Mistral's `params.json` as the `config.json` that vLLM makes of it."""
    moe, packing, multimodal = (_section(params, key) for key in ("moe", "quantization", "multimodal"))
    config = {_MISTRAL_KEYS.get(key, key): value for key, value in (params | moe).items()}
    architecture, kind = "MistralForCausalLM", "mistral"
    if moe.get("num_shared_experts"):
        architecture, kind = "DeepseekV3ForCausalLM", "deepseek_v3"  # Mistral Large 3 has its layout.
    elif moe:
        architecture, kind = "MixtralForCausalLM", "mixtral"
    if packing.get("qformat_weight") == "fp8_e4m3":
        packing = {"quant_method": "fp8"}
    window = params.get("sliding_window")
    return config | {
        "architectures": [architecture],
        "model_type": kind,
        "max_position_embeddings": params.get("max_position_embeddings") or _MISTRAL_CONTEXT,
        "quantization_config": params.get("quantization_config") or packing,
        "vision_config": config.get("vision_config") or multimodal.get("vision_encoder_args"),
        # A list gives a window for some layers only. Counting every layer as full errs on the safe side.
        "sliding_window": None if isinstance(window, list) else window,
    }


def _section(config: Json, key: str) -> Json:
    return value if isinstance(value := config.get(key), dict) else {}


def _eagle_head(config: Json) -> ModelFacts | None:
    """Return the facts of an EAGLE head whose config says that it is one. The first EAGLE's do not."""
    label = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    is_third = "eagle3" in label or bool(config.get("draft_vocab_size") and "dflash" not in label)
    # NVIDIA's Eagle vision models share the name, and have many layers.
    layer = _section(config, "transformer_layer_config") or config
    if not (is_third or ("eagle" in label and layer.get("num_hidden_layers") == 1)):
        return None
    facts = facts_from_config(layer | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"})
    target_size = config.get("target_hidden_size")
    head = EagleHead(
        version=3 if is_third else 1,
        target_hidden_size=target_size if type(target_size) is int else facts.hidden_size,
    )
    return facts.model_copy(update={"eagle": head})
