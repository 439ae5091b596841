"""Computes the frequencies of rotary position embeddings, with scaling. It uses no tensors or I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from modelfleet_engine.spec.errors import UnsupportedModelError
from modelfleet_engine.spec.footprint import ROPE_SCALINGS


@dataclass(frozen=True)
class Rope:
    inverse_frequencies: tuple[float, ...]
    scale: float = 1.0  # Multiplies the cosines and sines.
    stretched_positions: int = 0  # The context length after scaling, where config.json may understate it.


def parse_rope(config: Mapping[str, Any], head_dim: int) -> Rope:
    # transformers 5 writes rope_parameters; earlier versions, rope_theta and rope_scaling.
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise UnsupportedModelError("partial rotary embeddings")
    theta = rope.get("rope_theta", 10000)
    plain = tuple(math.pow(theta, -index / head_dim) for index in range(0, head_dim, 2))
    match rope.get("rope_type", rope.get("type", "default")):
        # Dynamic scaling starts only past max_position_embeddings, where no request goes.
        case "default" | "dynamic":
            return Rope(plain)
        case "linear":
            return Rope(tuple(frequency / rope["factor"] for frequency in plain))
        case "llama3":
            return Rope(tuple(_llama3_frequency(frequency, rope) for frequency in plain))
        case "yarn":
            return _yarn(plain, theta, rope)
        case other:
            raise UnsupportedModelError(f"the rope scaling {other}, only {', '.join(ROPE_SCALINGS)}")


def _blend(frequency: float, factor: float, kept: float) -> float:
    """Interpolates between a frequency divided by `factor` (`kept` is 0) and the frequency itself (1).

    Callers use it to stretch slow rotations, keep fast ones, and blend those between.
    """
    kept = min(max(kept, 0), 1)
    return frequency * (kept + (1 - kept) / factor)


def _llama3_frequency(frequency: float, rope: Mapping[str, Any]) -> float:
    turns = rope["original_max_position_embeddings"] * frequency / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return _blend(frequency, rope["factor"], (turns - low) / (high - low) if high > low else turns >= high)


def _yarn(plain: tuple[float, ...], theta: float, rope: Mapping[str, Any]) -> Rope:
    """Applies YaRN scaling to the unscaled frequencies in `plain`."""
    trained = rope.get("original_max_position_embeddings") or rope["max_position_embeddings"]
    factor = rope.get("factor") or rope["max_position_embeddings"] / trained

    def pair_that_turns(turns: float) -> float:
        return len(plain) * math.log(trained / (turns * math.tau), theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    width = last - first or 0.001
    scale = rope.get("attention_factor")
    if scale is None:
        has_ratio = rope.get("mscale") and rope.get("mscale_all_dim")
        scale = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if has_ratio else gain(1)
    frequencies = (_blend(value, factor, 1 - (pair - first) / width) for pair, value in enumerate(plain))
    return Rope(tuple(frequencies), float(scale), int(trained * factor))
