"""Checks each Triton kernel against plain torch on the CPU. It runs on a GPU or in Triton's interpreter."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modelfleet_engine.backends.torch.batches import BatchLimits, BatchPacker
from modelfleet_engine.backends.torch.devices import Device
from modelfleet_engine.backends.torch.operations import HeadNorms, LayerCache, PackedMatrix, Rotation
from modelfleet_engine.backends.torch.plain import PlainOperations, expanded
from modelfleet_engine.scheduling.pages import pages_for
from modelfleet_engine.scheduling.step import Chunk
from modelfleet_engine.spec.footprint import PAGE_TOKENS
from modelfleet_engine.spec.gpu_footprint import EXPAND_FROM_TOKENS, packed_layout

_PLAIN = PlainOperations()
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# A chunk's first position and its tokens: around the edges of pages, tiles and blocks of keys.
_MIXED = ((0, 1), (15, 1), (5, 70), (16, 1), (200, 1), (61, 5), (0, 17), (127, 16))
_DECODING = ((0, 1), (63, 1), (64, 1), (290, 1), (30, 3))


class Heads(NamedTuple):
    kv_heads: int
    group: int
    size: int


def checks(device: Device) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yields each check with its name.

    A GPU also gets a real model's sizes, which would take the interpreter hours.
    """
    is_card = device.torch_device.type == "cuda"
    llama = Heads(8 if is_card else 2, 4, 128)
    qwen, odd, ungrouped = Heads(1, 7, 64), Heads(1, 3, 22), Heads(2, 1, 32)
    cases: dict[str, Callable[[Device], None]] = {
        "norm": partial(_norm, size=4096),
        "norm, odd size": partial(_norm, size=42),
        "activation": partial(_gate, size=1100),
        "KV write": partial(_store, heads=llama),
        "KV write, head norms and int8": partial(_store, heads=qwen, has_norms=True, is_int8=True),
        "KV write, odd size": partial(_store, heads=odd, has_norms=True),
        "attention, mixed batch": partial(_attend, heads=llama, spans=_MIXED),
        "attention, padded decoding": partial(_attend, heads=qwen, spans=_DECODING, buckets=(12,)),
        "attention, window": partial(_attend, heads=odd, spans=_MIXED, window=21),
        "attention, long window": partial(_attend, heads=odd, spans=((300, 1), (180, 40)), window=150),
        "attention, int8 cache": partial(_attend, heads=ungrouped, spans=_MIXED, is_int8=True),
        "attention, wide heads": partial(_attend, heads=Heads(1, 4, 256), spans=((3, 40), (70, 1))),
    }
    forms: dict[str, dict[str, Any]] = {
        "int4 in groups of 32": {"kind": "int4", "group": 32, "has_zeros": True},
        "int4 in groups of 128": {"kind": "int4", "group": 128, "has_zeros": True},
        "int8 in groups of 32": {"kind": "int8", "group": 32, "has_zeros": False},
        "fp8 by rows": {"kind": "fp8", "group": None, "has_zeros": False},
    }
    shape = (6144, 4096) if is_card else (80, 300)
    for name, form in forms.items():
        cases[f"product, {name}"] = partial(_multiply, shape=shape, **form)
    cases["product, odd size"] = partial(_multiply, shape=(70, 50), kind="int8", group=64, has_zeros=True)
    if is_card:
        crowd = tuple((position, 1) for position in range(0, 2000, 10))
        cases["attention, full card"] = partial(_attend, heads=llama, spans=(*crowd, (3000, 700)))
        cases["attention, long context"] = partial(_attend, heads=llama, spans=((30000, 1),), is_int8=True)
    for name, case in cases.items():
        yield name, partial(_seeded, case, device)


def _seeded(case: Callable[[Device], None], device: Device) -> None:
    torch.manual_seed(0)
    case(device)


def _assert_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Raises unless each error is within a few roundings of `dtype` of its row's largest value."""
    scale = expected.float().abs().amax(-1, keepdim=True).clamp(min=1e-30)
    error = float(((actual.cpu().float() - expected.float()).abs() / scale).max())
    if not error <= _TOLERANCES[dtype]:
        raise AssertionError(f"off by {error:.2g} of a row's largest value; {_TOLERANCES[dtype]} is allowed")


def _on(device: Device, value: Any) -> Any:
    """Copies a tensor, or a dataclass of tensors, to the device."""
    if isinstance(value, Tensor):
        return value.to(device.torch_device, copy=True)
    if hasattr(value, "__dataclass_fields__"):
        return replace(value, **{name: _on(device, field) for name, field in vars(value).items()})
    return value


def _norm(device: Device, size: int) -> None:
    residual, update, weight = torch.randn(5, size), torch.randn(5, size).to(device.dtype), torch.rand(size)
    own_residual = _on(device, residual)
    actual = device.operations.add_and_normalise(own_residual, _on(device, update), _on(device, weight), 0.1)
    _assert_close(actual, _PLAIN.add_and_normalise(residual, update, weight, 0.1), device.dtype)
    _assert_close(own_residual, residual, torch.float32)


def _gate(device: Device, size: int) -> None:
    gate_up = (4 * torch.randn(3, 2 * size)).to(device.dtype)
    _assert_close(device.operations.gate(_on(device, gate_up)), _PLAIN.gate(gate_up), device.dtype)


def _random_cache(pages: int, heads: Heads, dtype: torch.dtype, is_int8: bool) -> LayerCache:
    shape = (2, pages, heads.kv_heads, PAGE_TOKENS)
    if is_int8:
        codes = torch.randint(-127, 128, (*shape, heads.size), dtype=torch.int8)
        return LayerCache(*codes, *(0.01 + 0.02 * torch.rand(shape)))
    return LayerCache(*torch.randn(*shape, heads.size).to(dtype))


def _store(device: Device, heads: Heads, has_norms: bool = False, is_int8: bool = False) -> None:
    slots = torch.tensor([17, -1, 0, 47, 16, -1], dtype=torch.int32)
    qkv = torch.randn(len(slots), heads.kv_heads * (heads.group + 2) * heads.size).to(device.dtype)
    qkv[2] = 0
    angles = 7 * torch.rand(len(slots), heads.size // 2)
    norms = HeadNorms(torch.rand(heads.size), torch.rand(heads.size), 0.1) if has_norms else None
    cache = _random_cache(3, heads, device.dtype, is_int8)
    inputs = (qkv, Rotation(angles.cos(), angles.sin()), norms, slots, cache)
    own = [_on(device, value) for value in inputs]
    _assert_close(device.operations.rotate_and_store(*own), _PLAIN.rotate_and_store(*inputs), device.dtype)
    for name, expected in vars(cache).items():
        if expected is not None:
            # An int8 code may round the other way, which is as much as bfloat16 is allowed.
            dtype = torch.bfloat16 if expected.dtype == torch.int8 else expected.dtype
            _assert_close(getattr(own[-1], name), expected, dtype)


def _attend(
    device: Device,
    heads: Heads,
    spans: tuple[tuple[int, int], ...],
    window: int = 1 << 30,
    is_int8: bool = False,
    buckets: tuple[int, ...] = (),
) -> None:
    page_count = sum(pages_for(start + count) for start, count in spans) + 1
    free = iter((1 + np.random.default_rng(0).permutation(page_count - 1)).tolist())
    chunks = [
        Chunk((0,) * count, start, tuple(next(free) for _ in range(pages_for(start + count))), None)
        for start, count in spans
    ]
    cache = _random_cache(page_count, heads, device.dtype, is_int8)
    # What no chunk has written must not be read, even to be multiplied by zero.
    for stale in (cache.key_scales, cache.value_scales) if is_int8 else (cache.keys, cache.values):
        assert stale is not None
        stale[0] = torch.nan
        for chunk in chunks:
            stale[chunk.pages[-1], :, (chunk.end_position - 1) % PAGE_TOKENS + 1 :] = torch.nan
    limits = BatchLimits(1 << 20, 1 << 20, 1 << 20, page_count, 1)
    step = BatchPacker(limits, device.operations.tile_tokens(heads.group, heads.size), buckets).pack(chunks)
    queries = torch.randn(step.layout.tokens, heads.kv_heads * heads.group, heads.size).to(device.dtype)
    actual, batch = _on(device, queries), step.layout.batch(_on(device, torch.from_numpy(step.values)))
    device.operations.attend(actual, _on(device, cache), batch, window)

    slots = batch.slots.tolist()
    for chunk in chunks:
        page, offset = divmod(chunk.start_position, PAGE_TOKENS)
        first = slots.index(chunk.pages[page] * PAGE_TOKENS + offset)
        own = slice(first, first + len(chunk.token_ids))
        queries[own] = textbook_attention(queries[own], cache, chunk, window)
    _assert_close(actual, queries, device.dtype)


def textbook_attention(queries: Tensor, cache: LayerCache, chunk: Chunk, window: int) -> Tensor:
    """Computes one sequence's attention directly, without tiles."""

    def context(pool: Tensor, scales: Tensor | None) -> Tensor:
        pages = list(chunk.pages)
        values = pool[pages].float() * (1 if scales is None else scales[pages][..., None])
        return values.transpose(0, 1).flatten(1, 2)[:, : chunk.end_position]

    keys, values = context(cache.keys, cache.key_scales), context(cache.values, cache.value_scales)
    grouped = queries.float().unflatten(1, (len(keys), -1))
    scores = torch.einsum("thgd,hkd->hgtk", grouped, keys) / queries.shape[2] ** 0.5
    distance = torch.arange(chunk.start_position, chunk.end_position)[:, None] - torch.arange(keys.shape[1])
    weights = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(-1)
    return torch.einsum("hgtk,hkd->thgd", weights, values).flatten(1, 2)


def _multiply(device: Device, shape: tuple[int, int], kind: Any, group: int | None, has_zeros: bool) -> None:
    rows, columns = shape
    padded, group = packed_layout(columns, group)
    codes = torch.randint(0, 256, (rows, padded // (2 if kind == "int4" else 1)), dtype=torch.uint8)
    if kind == "fp8":
        codes[codes & 127 == 127] = 1  # These two are not numbers.
    table = (padded // group, rows)
    matrix = PackedMatrix(
        kind=kind,
        codes=codes,
        scales=(0.001 + 0.002 * torch.rand(table)).to(torch.float32 if kind == "fp8" else torch.float16),
        zeros=torch.randint(0, 16 if kind == "int4" else 256, table).half() if has_zeros else None,
        group_columns=group,
    )
    own, weights = _on(device, matrix), expanded(matrix)[:, :columns]
    for tokens in (1, 19, 130, EXPAND_FROM_TOKENS):
        inputs = torch.randn(tokens, columns).to(device.dtype)
        actual = device.operations.multiply(_on(device, inputs), own)
        _assert_close(actual, inputs.float() @ weights.T, device.dtype)
