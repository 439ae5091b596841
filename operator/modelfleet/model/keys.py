"""Looks up a config's keys under their many spellings, and finds the ones that nothing looked up."""

import re
from typing import Any

from modelfleet.api.base import Json
from modelfleet.model.facts import UnsupportedModel
from modelfleet.model.families import Family

HIDDEN = ("hidden_size", "n_embd", "d_model", "n_embed")
INTERMEDIATE = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
EXPERT_COUNT = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
LAYER_COUNT = ("num_hidden_layers", "n_layer", "num_layers", "n_layers")
NESTED = ("text_config", "llm_config", "language_config")

_LARGEST_SIZE = 2**31
# Keys for training, sampling, positions, routing and bookkeeping, none of which changes a size.
_HARMLESS = re.compile(
    r"token_(id|index)|^original_max|drop|init|eps|rope|rotary|theta|bias|scal(e|ing|ar)|multiplier|loss|coef|norm"
    r"|softcap|limit|_act$|activation|top_?[kp]|_func|rout(er|ing)|(expert|n)_group|label|penalty|beam|dtype"
    r"|(max|min|context)_length|parallel"
    r"|^(_|output_|return_|num_return|num_logits|use_cache|auto_map|architectures|transformers_|pretraining)"
    r"|^(temperature|typical_p|ep_size|seq_aux|tie_|quantization_config|compression_config|vision_|audio_)"
)
# In a known family, only keys like these are taken for a new kind of layer.
_STRUCTURAL = re.compile(r"latent|lora_rank|compress|kv_|expert|(linear|sparse)_att|layer_(types|pattern)")

# No cautious figure can stand in for one of these.
_ESSENTIAL = {*HIDDEN, *INTERMEDIATE, *CONTEXT, *EXPERT_COUNT, *LAYER_COUNT, *NESTED, "model_type"}
_ESSENTIAL_WORDS = re.compile(
    r"vocab_size$|intermediate_size$|^(n|num)_(\w+_)?heads?$|^head_dim$|^quantization_"
)


def dispensable_keys(config: Json) -> list[str]:
    """List the keys, at the top and in a nested text config, without which a model can still be sized."""
    sections = [config, *(config[name] for name in NESTED if isinstance(config.get(name), dict))]
    keys = dict.fromkeys(key for section in sections for key, value in section.items() if value)
    return [key for key in keys if key not in _ESSENTIAL and not _ESSENTIAL_WORDS.search(key)]


def without_key(config: Json, key: str) -> Json:
    return {
        name: without_key(value, key) if name in NESTED and isinstance(value, dict) else value
        for name, value in config.items()
        if name != key
    }


class Config:
    """A config's values, over its family's defaults."""

    def __init__(self, values: Json, family: Family | None = None) -> None:
        self.family = family or Family()
        self.values = {**self.family.defaults, **values}
        self._layer: int | None = None
        self._asked: set[str] = set()

    def of_layer(self, index: int, overrides: Json) -> "Config":
        """Return the config as one layer sees it, where a list of sizes stands for that layer's."""
        view = Config(self.values | overrides, self.family)
        view._layer, view._asked = index, self._asked
        return view

    def get(self, *names: str) -> Any:
        self._asked.update(names)
        return next((self.values[name] for name in names if self.values.get(name) is not None), None)

    def size(self, *names: str, default: int | None = None) -> int:
        """Return the first of these keys that is set, which must be a positive whole number.

        A list has a size for each layer, and the whole model's is the largest.
        Raises UnsupportedModel for any other value, or if none is set and there is no default.
        """
        self._asked.update(names)
        for name in names:
            value = self.values.get(name)
            if isinstance(value, list) and len(value) > (self._layer or 0):
                value = max(value) if self._layer is None else value[self._layer]
            if value in (None, 0, -1, "auto"):
                continue
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            if type(value) is not int or not 0 < value < _LARGEST_SIZE:
                quoted = ", but text" if isinstance(value, str) else ""
                raise UnsupportedModel(f"its config's {name} is not one positive whole number{quoted}")
            return value
        if default is None:
            raise UnsupportedModel(f"its config has no {names[0]}, so its memory can't be worked out")
        return default

    def unknown_keys(self, only_structural: bool) -> list[str]:
        """List the keys that nothing has looked up and that may change a size, the likeliest first."""
        unknown = [
            key
            for key, value in self.values.items()
            if value and key not in self._asked and not _HARMLESS.search(key)
        ]
        sizes = [key for key in unknown if not isinstance(self.values[key], bool | str)]
        structural = [key for key in sizes if _STRUCTURAL.search(key)]
        return structural if only_structural else list(dict.fromkeys([*structural, *sizes, *unknown]))
