"""Holds the kernels that work on one token at a time: norms, rotation, the KV write and the activation."""

import triton
import triton.language as tl


@triton.jit
def add_and_normalise(residual, update, weight, output, epsilon, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    used = columns < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + columns
    gain = tl.load(weight + columns, used, 0.0)
    total = tl.load(residual + at, used, 0.0) + tl.load(update + at, used, 0.0).to(tl.float32)
    normalised = total * tl.rsqrt(tl.sum(total * total, 0) / SIZE + epsilon) * gain
    # Several warps may hold the same element, and all must have read it before one overwrites it.
    tl.debug_barrier()
    tl.store(residual + at, total, used)
    tl.store(output + at, normalised.to(output.dtype.element_ty), used)


@triton.jit
def gate(gate_up, output, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    used = columns < SIZE
    source = gate_up + token * 2 * SIZE + columns
    left = tl.load(source, used, 0.0).to(tl.float32)
    right = tl.load(source + SIZE, used, 0.0).to(tl.float32)
    gated = left * tl.sigmoid(left) * right
    tl.store(output + token * SIZE + columns, gated.to(output.dtype.element_ty), used)


@triton.jit
def _halves(source, used, HALF: tl.constexpr):
    return tl.load(source, used, 0.0).to(tl.float32), tl.load(source + HALF, used, 0.0).to(tl.float32)


@triton.jit
def _rotated(first, second, cos, sin, norm, epsilon, columns, HALF: tl.constexpr):
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first_gain, second_gain = _halves(norm + columns, columns < HALF, HALF)
        first = first * scale * first_gain
        second = second * scale * second_gain
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _store_head(pool, scales, row, first, second, columns, HALF: tl.constexpr):
    if scales is not None:
        scale = tl.max(tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1), 0) / 127
        tl.store(scales + row, scale)
        first = tl.floor(first / tl.maximum(scale, 1e-30) + 0.5)
        second = tl.floor(second / tl.maximum(scale, 1e-30) + 0.5)
    target = pool + row * 2 * HALF + columns
    tl.store(target, first.to(pool.dtype.element_ty), columns < HALF)
    tl.store(target + HALF, second.to(pool.dtype.element_ty), columns < HALF)


@triton.jit
def rotate_and_store(
    qkv,
    queries,
    cosines,
    sines,
    query_norm,
    key_norm,
    epsilon,
    slots,
    keys,
    values,
    key_scales,
    value_scales,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
):
    """Rotates queries and keys, and writes keys and values to the cache.

    One program handles one token's KV head, and the `GROUP` query heads that share it.
    """
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    columns = tl.arange(0, HALF_BLOCK)[None, :]
    members = tl.arange(0, GROUP_BLOCK)[:, None]
    in_head = columns < HALF
    in_group = in_head & (members < GROUP)
    source = qkv + token * (GROUP + 2) * KV_HEADS * 2 * HALF
    query_at = (kv_head * GROUP + members) * 2 * HALF + columns
    key_at = (KV_HEADS * GROUP + kv_head) * 2 * HALF + columns

    slot = tl.load(slots + token)
    cos = tl.load(cosines + token * HALF + columns, in_head, 0.0)
    sin = tl.load(sines + token * HALF + columns, in_head, 0.0)
    query_1, query_2 = _halves(source + query_at, in_group, HALF)
    key_1, key_2 = _halves(source + key_at, in_head, HALF)
    value_1, value_2 = _halves(source + key_at + KV_HEADS * 2 * HALF, in_head, HALF)

    query_1, query_2 = _rotated(query_1, query_2, cos, sin, query_norm, epsilon, columns, HALF)
    target = queries + token * GROUP * KV_HEADS * 2 * HALF + query_at
    tl.store(target, query_1.to(queries.dtype.element_ty), in_group)
    tl.store(target + HALF, query_2.to(queries.dtype.element_ty), in_group)
    key_1, key_2 = _rotated(key_1, key_2, cos, sin, key_norm, epsilon, columns, HALF)
    if slot >= 0:
        row = ((slot // PAGE).to(tl.int64) * KV_HEADS + kv_head) * PAGE + slot % PAGE
        _store_head(keys, key_scales, row, key_1, key_2, columns, HALF)
        _store_head(values, value_scales, row, value_1, value_2, columns, HALF)
