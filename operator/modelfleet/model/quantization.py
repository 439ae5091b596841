"""Reads a checkpoint's `quantization_config`: the bits that a weight takes, and which stay unquantised."""

import re
from dataclasses import dataclass

from modelfleet.api.base import Json
from modelfleet.model.facts import Quantization, UnsupportedModel

_SCALE_BITS = 16
_SPARED_KEYS = (
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "llm_int8_skip_modules",
)


@dataclass(frozen=True)
class Scheme:
    facts: Quantization
    stored_bits: float
    """Bits a weight, with its share of the scales and zero points."""
    spared: re.Pattern[str] | None
    doubt: str | None = None

    def bits_of(self, module: str) -> float:
        return 16 if self.spared and self.spared.search(module) else self.stored_bits


def read_scheme(config: Json) -> Scheme:
    method = str(config.get("quant_method") or "").lower()[:40]
    algorithm = str(config.get("quant_algo") or "").upper()
    method = method or ("modelopt" if algorithm else "bitsandbytes" if "load_in_8bit" in config else "")
    bits, group, group_bits, doubt = 8.0, 0, 0.0, None
    if method in ("awq", "gptq", "auto-round"):
        bits, group = config.get("bits") or config.get("w_bit") or 4, config.get("group_size", 128)
        group_bits = _SCALE_BITS + bits
    elif method == "mxfp4":
        bits, group, group_bits = 4, 32, 8
    elif method == "modelopt" and "FP4" in algorithm:
        bits, group, group_bits = 4, 16, 8
    elif method in ("fp8", "fbgemm_fp8") or (method == "modelopt" and "FP8" in algorithm):
        rows, group = config.get("weight_block_size") or (1, 0)
        group_bits = 32 / rows
    elif method == "compressed-tensors":
        schemes = [
            each["weights"] for each in (config.get("config_groups") or {}).values() if each["weights"]
        ]
        weights = max(schemes, key=lambda each: each["num_bits"], default={"num_bits": 16})
        bits, group = weights["num_bits"], weights.get("group_size") or 0
        scale_bits = 8 if weights.get("type") == "float" else _SCALE_BITS
        group_bits = scale_bits + (0 if weights.get("symmetric", True) else bits)
        if len({each["num_bits"] for each in schemes}) != 1:
            doubt = f"the checkpoint mixes precisions, and all are counted at {bits} bits"
    elif method == "bitsandbytes":
        if config.get("load_in_4bit"):
            bits, group, group_bits = 4, 64, 8.125 if config.get("bnb_4bit_use_double_quant") else 32
    elif isinstance(config.get("bits"), int | float):
        bits, group, group_bits = config["bits"], config.get("group_size") or 128, 2 * _SCALE_BITS
        doubt = f"quantisation {method!r} is unknown, and is counted at {bits} bits with scales"
    else:
        bits, doubt = 16, f"quantisation {method!r} is unknown, and is counted as unquantised"
    if not 1 <= bits <= 16:
        raise UnsupportedModel("its quantization_config gives a number of bits outside 1 to 16")
    group = max(group, 0)  # -1 stands for one scale a row.
    kv_scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    facts = Quantization(
        method=method, bits=bits, group_size=group or None, kv_cache_dtype="fp8" if kv_scheme else None
    )
    return Scheme(facts, bits + (group_bits / group if group else 0), _spared(config), doubt)


def _spared(config: Json) -> re.Pattern[str] | None:
    """Return a pattern for the modules that stay unquantised.

    Tools name them by a piece of the path, by a glob, or by `re:` and a regular expression.
    """
    patterns = [
        f"^(?:{name.removeprefix('re:')})"
        if name.startswith("re:")
        else r"(?:^|\.)" + re.escape(name.rstrip(".")).replace(r"\*", ".*") + r"(?:\.|$)"
        for key in _SPARED_KEYS
        for name in config.get(key) or ()
    ]
    return re.compile("|".join(patterns)) if patterns else None
