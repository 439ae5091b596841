"""Reads config.json, and refuses a model that the engine would run wrongly. No tensors and no I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from modelfleet_engine.errors import StartupError
from modelfleet_engine.footprint import ARCHITECTURES, Dimensions


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    architecture: str
    dimensions: Dimensions
    max_position_embeddings: int
    norm_epsilon: float
    inverse_frequencies: tuple[float, ...]  # Rotary angles a position, with any scaling applied.
    eos_token_ids: frozenset[int]


def parse_config(config: Mapping[str, Any]) -> ModelConfig:
    try:
        architecture = _check_supported(config)
        dimensions = _dimensions(config)
        return ModelConfig(
            architecture=architecture,
            dimensions=dimensions,
            max_position_embeddings=_size(config, "max_position_embeddings", 2048),
            norm_epsilon=float(config.get("rms_norm_eps", 1e-6)),
            inverse_frequencies=_inverse_frequencies(config, dimensions.head_dim),
            eos_token_ids=eos_token_ids(config),
        )
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"config.json has a missing or malformed value: {error}") from error


def eos_token_ids(config: Mapping[str, Any]) -> frozenset[int]:
    """Reads config.json or generation_config.json, where this is a number, a list or absent."""
    value = config.get("eos_token_id")
    return frozenset(item for item in (value if isinstance(value, list) else [value]) if type(item) is int)


def _unsupported(what: str) -> StartupError:
    return StartupError(f"The bundled engine does not support {what}. Use runtime vllm for this model.")


def _check_supported(config: Mapping[str, Any]) -> str:
    architecture = str((config.get("architectures") or [config.get("model_type", "(none named)")])[0])
    if architecture not in ARCHITECTURES:
        raise _unsupported(f"the architecture {architecture}, only {', '.join(ARCHITECTURES)}")
    if quantization := config.get("quantization_config"):
        raise _unsupported(f"checkpoints quantised with {quantization.get('quant_method', 'another tool')}")
    if config.get("hidden_act", "silu") != "silu":
        raise _unsupported(f"the activation {config['hidden_act']}")
    for key in ("attention_bias", "mlp_bias"):
        if config.get(key):
            raise _unsupported(f"models with {key}")
    return architecture


def _size(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value < 2**30:
        raise ValueError(f"{key} must be a positive integer, not {value!r}")
    return value


def _dimensions(config: Mapping[str, Any]) -> Dimensions:
    hidden_size, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    dimensions = Dimensions(
        vocab_size=_size(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_size(config, "intermediate_size"),
        layers=_size(config, "num_hidden_layers"),
        heads=heads,
        kv_heads=_size(config, "num_key_value_heads", heads),
        head_dim=_size(config, "head_dim", hidden_size // heads),
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        checkpoint_bytes_per_weight=4
        if (config.get("dtype") or config.get("torch_dtype")) == "float32"
        else 2,
    )
    if heads % dimensions.kv_heads or dimensions.head_dim % 2:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    return dimensions


def _inverse_frequencies(config: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    # transformers 5 writes rope_parameters; earlier versions, rope_theta and rope_scaling.
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    if rope.get("partial_rotary_factor", 1) != 1:
        raise _unsupported("partial rotary embeddings")
    plain = [math.pow(rope.get("rope_theta", 10000), -index / head_dim) for index in range(0, head_dim, 2)]
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return tuple(plain)
        case "linear":
            return tuple(frequency / rope["factor"] for frequency in plain)
        case "llama3":
            return tuple(_llama3_frequency(frequency, rope) for frequency in plain)
        case other:
            raise _unsupported(f"the rope scaling {other}")


def _llama3_frequency(frequency: float, rope: Mapping[str, Any]) -> float:
    """Slow rotations are stretched, fast ones are kept, and those between are blended."""
    turns = rope["original_max_position_embeddings"] * frequency / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
    return float(frequency * (kept + (1 - kept) / rope["factor"]))
