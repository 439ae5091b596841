"""The architectures whose layout is known, and what their configs leave unsaid.

Each entry repeats the defaults of that `model_type` in transformers. None is fitted to a
measurement, and none is for one size of a model.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from modelfleet.api.base import Json
from modelfleet.model.facts import UnsupportedModel

_LARGEST_SIZE = 2**31


@dataclass(frozen=True)
class Family:
    defaults: Json = field(default_factory=dict)
    nested_defaults: Json = field(default_factory=dict)
    """More defaults for a `text_config`, which is saved without the values that equal its class's."""
    mlp_matrices: int = 3
    windows: bool = False
    """Whether `sliding_window` is obeyed when no `layer_types` says where."""
    gated_attention: bool = False
    learned_positions: bool = False
    mixer: Literal["mamba", "mamba2", "delta"] | None = None


def _sizes(vocab: int, hidden: int, intermediate: int, layers: int, heads: int, **others: int) -> Json:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        **others,
    }


_TIED = {"tie_word_embeddings": True}
_GEMMA = {**_TIED, "head_dim": 256}
_PLAIN = Family()
_WINDOWED = Family(windows=True)
_QWEN = Family({"use_sliding_window": False, "max_window_layers": 28}, windows=True)
_DELTA = Family({"full_attention_interval": 4, "head_dim": 256}, gated_attention=True, mixer="delta")

_ENCODER = Family(_TIED, mlp_matrices=2, learned_positions=True)

ENCODERS = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "mpnet"], _ENCODER),
    **dict.fromkeys(["modernbert", "nomic_bert", "new"], Family(_TIED)),
}
FAMILIES = {
    **ENCODERS,
    "llama": Family(nested_defaults=_sizes(32000, 4096, 11008, 32, 32, max_position_embeddings=2048)),
    "mistral": Family({"num_key_value_heads": 8}, _sizes(32000, 4096, 14336, 32, 32), windows=True),
    "gemma": Family(_GEMMA),
    "gemma2": Family({**_GEMMA, "sliding_window": 4096, "sliding_window_pattern": 2}, windows=True),
    "gemma3_text": Family(
        {**_GEMMA, "sliding_window": 4096, "sliding_window_pattern": 6},
        _sizes(262208, 2304, 9216, 26, 8, num_key_value_heads=4, max_position_embeddings=131072),
        windows=True,
    ),
    "cohere": Family(_TIED),
    "cohere2": Family({**_TIED, "sliding_window": 4096, "sliding_window_pattern": 4}, windows=True),
    "gpt_oss": Family({"head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2}, windows=True),
    "llama4_text": Family(
        {"attention_chunk_size": 8192, "sliding_window_pattern": 4, "n_shared_experts": 1}, windows=True
    ),
    "smollm3": Family(_TIED),
    "gpt2": Family(_TIED, mlp_matrices=2, learned_positions=True),
    "opt": Family(_TIED, mlp_matrices=2, learned_positions=True),
    "gpt_neox": Family(mlp_matrices=2),
    "phi": Family(mlp_matrices=2),
    "starcoder2": Family(_TIED, mlp_matrices=2, windows=True),
    "nemotron": Family(mlp_matrices=2),
    "jamba": Family(mixer="mamba"),
    "mamba": Family(_TIED, mixer="mamba"),
    "falcon_mamba": Family(_TIED, mixer="mamba"),
    "mamba2": Family(mixer="mamba2"),
    "bamba": Family(mixer="mamba2"),
    "falcon_h1": Family(mixer="mamba2"),
    "granitemoehybrid": Family(mixer="mamba2"),
    "nemotron_h": Family(mlp_matrices=2, mixer="mamba2"),
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], _DELTA),
    "qwen3": Family({**_QWEN.defaults, "head_dim": 128}, windows=True),
    **dict.fromkeys(["qwen2", "qwen2_moe", "qwen3_moe"], _QWEN),
    **dict.fromkeys(["qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"], _QWEN),
    **dict.fromkeys(["qwen3_vl_text", "qwen3_vl_moe_text"], _QWEN),
    **dict.fromkeys(["mixtral", "ministral", "ministral3", "phi3", "phimoe", "olmo3"], _WINDOWED),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "kimi_k2", "glm4", "glm4_moe"], _PLAIN),
    **dict.fromkeys(["granite", "granitemoe", "olmo", "olmo2", "olmoe", "stablelm"], _PLAIN),
}


class Config:
    """Looks up a config's values under any of their spellings, and falls back on its family's defaults."""

    def __init__(self, values: Json, family: Family = _PLAIN) -> None:
        self.values = {**family.defaults, **values}
        self.family = family

    def get(self, *names: str) -> Any:
        return next((self.values[name] for name in names if self.values.get(name) is not None), None)

    def size(self, *names: str, default: int | None = None) -> int:
        """Return the first of these keys that is set, which must be a positive whole number.

        Raises UnsupportedModel if it is not, or if none is set and there is no default.
        """
        name = next((name for name in names if self.values.get(name) not in (None, 0, "auto")), None)
        if name is None:
            if default is None:
                raise UnsupportedModel(f"its config has no {names[0]}, so its memory can't be worked out")
            return default
        value = self.values[name]
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not 0 < value < _LARGEST_SIZE:
            quoted = ", but text" if isinstance(value, str) else ""
            raise UnsupportedModel(f"its config's {name} is not one positive whole number{quoted}")
        return value
