"""Quantises rows of weights, and packs them into the form that the kernels read."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from modelfleet_engine.spec.footprint import BLOCK_COLUMNS
from modelfleet_engine.spec.gpu_footprint import PACKED_COLUMNS, packed_layout

Kind = Literal["int4", "int8", "fp8"]

_SMALLEST_SCALE = 2.0**-24  # Of float16.


class PackedRows(NamedTuple):
    codes: Tensor
    scales: Tensor  # (rows, groups)
    zeros: Tensor | None


def quantized_rows(weights: Tensor, kind: Kind) -> PackedRows:
    """Quantises float weights to int8 or int4, with a scale for each block of columns."""
    padded, group = packed_layout(weights.shape[1], BLOCK_COLUMNS)
    blocks = torch.unflatten(functional.pad(weights.float(), (0, padded - weights.shape[1])), 1, (-1, group))
    if kind == "int8":
        scales = (blocks.abs().amax(2, keepdim=True) / 127).clamp(min=_SMALLEST_SCALE)
        return PackedRows(
            packed((blocks / scales).round().flatten(1) + 128, kind), scales[..., 0].half(), None
        )
    low, high = blocks.amin(2, keepdim=True).clamp(max=0), blocks.amax(2, keepdim=True).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=_SMALLEST_SCALE)
    zeros = (-low / scales).round()
    for _ in range(2):
        # Refit the scale by least squares: the best one for these steps differs a little from the one that
        # chose them.
        steps = (blocks / scales).round().clamp(-zeros, 15 - zeros)
        fitted = (steps * blocks).sum(2, keepdim=True) / steps.square().sum(2, keepdim=True).clamp(min=1)
        scales = fitted.clamp(min=_SMALLEST_SCALE)
    return PackedRows(packed((steps + zeros).flatten(1), kind), scales[..., 0].half(), zeros[..., 0].half())


def packed(codes: Tensor, kind: Kind) -> Tensor:
    """Packs codes, given one per element and in whole blocks, into bytes. At 4 bits, two share a byte."""
    codes = codes.to(torch.uint8)
    if kind != "int4":
        return codes
    low, high = torch.unflatten(codes, 1, (-1, 2, PACKED_COLUMNS // 2)).unbind(2)
    return (low | high << 4).flatten(1)
