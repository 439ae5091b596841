"""Parses config.json, and refuses a model that the engine would run wrongly. It uses no tensors or I/O."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from modelfleet_engine.spec.errors import StartupError, UnsupportedModelError
from modelfleet_engine.spec.footprint import ARCHITECTURES, Dimensions
from modelfleet_engine.spec.quantization_config import parse_quantization
from modelfleet_engine.spec.rope import parse_rope

_LLAMA, _MISTRAL, _QWEN2, _QWEN3 = ARCHITECTURES
# These are the values that transformers assumes where config.json lacks the key.
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, int]] = {
    _LLAMA: {"max_position_embeddings": 2048},
    _MISTRAL: {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    _QWEN2: _QWEN_DEFAULTS,
    _QWEN3: _QWEN_DEFAULTS | {"head_dim": 128},
}
_MAX_LAYERS = 1024
_MAX_HEAD_DIM = 512


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    architecture: str
    dimensions: Dimensions
    max_position_embeddings: int
    norm_epsilon: float
    inverse_frequencies: tuple[float, ...]  # The rotary angle per position, with any scaling applied.
    rope_scale: float  # Multiplies the rotary cosines and sines.
    # The tokens that a token attends to in each layer, itself included. None is all of them.
    sliding_windows: tuple[int | None, ...]
    eos_token_ids: frozenset[int]


def parse_config(config: Mapping[str, Any]) -> ModelConfig:
    """Parses a model's config.json. Raises StartupError if it is malformed or the model is unsupported."""
    try:
        architecture = _check_supported(config)
        config = {**_DEFAULTS[architecture], **config}
        dimensions = _dimensions(architecture, config)
        rope = parse_rope(config, dimensions.head_dim)
        return ModelConfig(
            architecture=architecture,
            dimensions=dimensions,
            max_position_embeddings=max(_size(config, "max_position_embeddings"), rope.stretched_positions),
            norm_epsilon=float(config.get("rms_norm_eps", 1e-6)),
            inverse_frequencies=rope.inverse_frequencies,
            rope_scale=rope.scale,
            sliding_windows=_sliding_windows(architecture, config, dimensions.layers),
            eos_token_ids=eos_token_ids(config),
        )
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(f"config.json has a missing or malformed value: {error}") from error


def eos_token_ids(config: Mapping[str, Any]) -> frozenset[int]:
    """Returns `eos_token_id` of config.json or generation_config.json: a number, a list or absent."""
    value = config.get("eos_token_id")
    return frozenset(item for item in (value if isinstance(value, list) else [value]) if type(item) is int)


def _check_supported(config: Mapping[str, Any]) -> str:
    """Returns the model's architecture. Raises if it, or the activation, is unsupported."""
    architecture = str((config.get("architectures") or [config.get("model_type", "(none named)")])[0])
    if architecture not in ARCHITECTURES:
        raise UnsupportedModelError(f"the architecture {architecture}, only {', '.join(ARCHITECTURES)}")
    if config.get("hidden_act", "silu") != "silu":
        raise UnsupportedModelError(f"the activation {config['hidden_act']}")
    return architecture


def _size(config: Mapping[str, Any], key: str, default: int | None = None, limit: int = 2**30) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value <= limit:
        raise ValueError(f"{key} must be a positive integer up to {limit}, not {value!r}")
    return value


def _dimensions(architecture: str, config: Mapping[str, Any]) -> Dimensions:
    hidden_size, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    attention_bias = architecture in (_LLAMA, _QWEN3) and bool(config.get("attention_bias"))
    is_float32 = (config.get("dtype") or config.get("torch_dtype")) == "float32"
    dimensions = Dimensions(
        vocab_size=_size(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_size(config, "intermediate_size"),
        layers=_size(config, "num_hidden_layers", limit=_MAX_LAYERS),
        heads=heads,
        kv_heads=_size(config, "num_key_value_heads", heads),
        head_dim=_size(config, "head_dim", hidden_size // heads, _MAX_HEAD_DIM),
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        checkpoint_bytes_per_weight=4 if is_float32 else 2,
        qkv_bias=attention_bias or architecture == _QWEN2,
        attention_output_bias=attention_bias,
        mlp_bias=architecture == _LLAMA and bool(config.get("mlp_bias")),
        qk_norm=architecture == _QWEN3,
        checkpoint_quantization=parse_quantization(config.get("quantization_config")),
    )
    if heads % dimensions.kv_heads or dimensions.head_dim % 2:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    return dimensions


def _sliding_windows(architecture: str, config: Mapping[str, Any], layers: int) -> tuple[int | None, ...]:
    """Returns each layer's attention window in tokens, or None for a layer with full attention."""
    is_used = architecture == _MISTRAL or (architecture != _LLAMA and config.get("use_sliding_window"))
    if not is_used or config["sliding_window"] is None:
        return (None,) * layers
    window = _size(config, "sliding_window")
    if kinds := config.get("layer_types"):
        return tuple(window if kinds[layer] == "sliding_attention" else None for layer in range(layers))
    first = 0 if architecture == _MISTRAL else config["max_window_layers"]
    return tuple(window if layer >= first else None for layer in range(layers))
