"""Parses `quantization_config` in config.json. It uses no tensors or I/O."""

from collections.abc import Mapping
from typing import Any

from modelfleet_engine.spec.errors import UnsupportedModelError
from modelfleet_engine.spec.footprint import BLOCK_COLUMNS, CHECKPOINT_QUANTIZATIONS, CheckpointQuantization


def parse_quantization(config: Mapping[str, Any] | None) -> CheckpointQuantization | None:
    """Returns how the checkpoint is quantised, or None if it is not. Raises for an unsupported scheme."""
    if not config:
        return None
    match str(config.get("quant_method", "another tool")).lower():
        case "awq":
            return _awq(config)
        case "gptq":
            return _gptq(config)
        case "fp8":
            return _fp8(config.get("weight_block_size"))
        case "fbgemm_fp8":
            return _fp8(None)
        case "compressed-tensors":
            return _compressed_tensors(config)
        case other:
            raise UnsupportedModelError(
                f"checkpoints quantised with {other}, only {', '.join(CHECKPOINT_QUANTIZATIONS)}"
            )


def _group_columns(size: object) -> int | None:
    if size in (-1, None):
        return None
    if type(size) is not int or not 0 < size < 2**30 or size % BLOCK_COLUMNS:
        raise UnsupportedModelError(f"quantisation groups of {size!r}, only multiples of {BLOCK_COLUMNS}")
    return size


def _awq(config: Mapping[str, Any]) -> CheckpointQuantization:
    bits = config.get("bits", config.get("w_bit", 4))
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    if bits != 4 or layout != "gemm" or not config.get("zero_point", True):
        raise UnsupportedModelError(f"{bits}-bit {layout} AWQ, only 4-bit gemm with zero points")
    group_size = config.get("group_size", config.get("q_group_size", 128))
    return CheckpointQuantization(method="awq", bits=4, group_columns=_group_columns(group_size))


def _gptq(config: Mapping[str, Any]) -> CheckpointQuantization:
    bits = config.get("bits")
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if config.get("is_marlin_format"):
        layout = "marlin"
    if bits not in (4, 8) or layout not in ("gptq", "gptq_v2"):
        raise UnsupportedModelError(
            f"{bits}-bit GPTQ in the {layout} format, only 4 or 8 bits in gptq or gptq_v2"
        )
    if config.get("dynamic") or config.get("lm_head"):
        raise UnsupportedModelError("GPTQ with settings for each module, or with a quantised lm_head")
    return CheckpointQuantization(
        method="gptq",
        bits=int(bits),
        group_columns=_group_columns(config.get("group_size", 128)),
        reordered=bool(config.get("desc_act")),
        zero_bias=int(layout == "gptq"),
    )


def _fp8(block: list[int] | None) -> CheckpointQuantization:
    """Returns the scheme for FP8 weights.

    Any activation scales are ignored: activations stay in floats, which is more exact.
    """
    rows, columns = block or (1, None)
    if type(rows) is not int or rows < 1:
        raise ValueError(f"an FP8 block must have a positive number of rows, not {rows!r}")
    return CheckpointQuantization(
        method="fp8", bits=8, group_columns=_group_columns(columns), group_rows=rows
    )


def _compressed_tensors(config: Mapping[str, Any]) -> CheckpointQuantization:
    schemes = [group.get("weights") or {} for group in config.get("config_groups", {}).values()]
    is_fp8 = (
        config.get("format") in ("float-quantized", "naive-quantized")
        and len(schemes) == 1
        and (schemes[0].get("type"), schemes[0].get("num_bits")) == ("float", 8)
        and schemes[0].get("strategy") in ("tensor", "channel", "block")
        and (config.get("sparsity_config") or {}).get("format", "dense") == "dense"
        and not config.get("transform_config")
    )
    if not is_fp8:
        raise UnsupportedModelError("checkpoints quantised with compressed-tensors, except plain FP8")
    return _fp8(schemes[0].get("block_structure"))
