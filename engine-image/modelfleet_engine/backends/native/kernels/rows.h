/* The work on a token's values between matrix products. */
#pragma once

#include "vector.h"

static void normalize(float *output, const float *input, const float *weight, int size, float epsilon) {
    Floats squares = splat(0);
    for (int i = 0; i < size; i += LANES) {
        Floats x = load_some(input + i, size - i);
        squares = multiply_add(x, x, squares);
    }
    float scale = 1 / __builtin_sqrtf(lane_sum(squares) / size + epsilon);
    int i = 0;
    for (; i + LANES <= size; i += LANES) store(output + i, load(input + i) * scale * load(weight + i));
    for (; i < size; i++) output[i] = input[i] * scale * weight[i];
}

static void gate(Sums *gates, const Sums *ups, int tokens) {
    for (int t = 0; t < tokens; t++) UNROLL for (int i = 0; i < PANEL_ROWS; i += LANES) {
        Floats x = load(gates[t] + i);
        store(gates[t] + i, x * load(ups[t] + i) / (1 + exponential(-larger(splat(-80), x))));
    }
}

/* `rotation` is the cosines, then the sines. */
static void rotate(float *head, const float *rotation, int head_dim) {
    int half = head_dim / 2, i = 0;
    for (; i + LANES <= half; i += LANES) {
        Floats x = load(head + i), y = load(head + half + i), cos = load(rotation + i), sin = load(rotation + half + i);
        store(head + i, x * cos - y * sin);
        store(head + half + i, y * cos + x * sin);
    }
    for (; i < half; i++) {
        float x = head[i], y = head[half + i];
        head[i] = x * rotation[i] - y * rotation[half + i];
        head[half + i] = y * rotation[i] + x * rotation[half + i];
    }
}

INLINE void code_block(CodedBlock *restrict block, const float *restrict values) {
    Floats peaks = splat(0), total = splat(0);
    UNROLL for (int i = 0; i < BLOCK_COLUMNS; i += LANES) {
        Floats sizes = magnitude(load(values + i));
        /* If two neighbours' codes add up to 128 at most, their products with any weights fit 16 bits. */
        if (NARROW_PAIRS) sizes += (Floats)((LanePairs)sizes >> 32);
        peaks = larger(peaks, sizes);
    }
    float peak = lane_max(peaks), inverse = 127 / (peak > 1e-30f ? peak : 1e-30f);
    UNROLL for (int i = 0; i < BLOCK_COLUMNS; i += LANES) {
        Floats shifted = multiply_add(load(values + i), splat(inverse), splat(ROUNDER));
        store_int8(block->values + i, low_bits(shifted));
        total += shifted - ROUNDER;
    }
    float sum = lane_sum(total);
    /* The sum carries any value that is not a number into the scale, and so into the logits. */
    block->scale = peak * (1.f / 127) + 0 * sum;
    block->offset = (int32_t)((to_bits(ROUNDER) - to_bits(sum + ROUNDER)) << 7);
}

static void set_inputs(const Inputs *inputs, int token, int first_column, const float *values, int count) {
    size_t stride = tile_tokens(inputs, token) * input_block_bytes(inputs->is_coded);
    size_t offset = first_column / BLOCK_COLUMNS * stride;
    char *blocks = inputs_at(inputs, token);
    for (int first = 0; first < count; first += BLOCK_COLUMNS, offset += stride) {
        float padded[BLOCK_COLUMNS];
        const float *source = values + first;
        if (count - first < BLOCK_COLUMNS) {
            memset(padded, 0, sizeof padded);
            source = memcpy(padded, source, (count - first) * sizeof(float));
        }
        if (inputs->is_coded) code_block((CodedBlock *)(blocks + offset), source);
        else UNROLL for (int i = 0; i < BLOCK_COLUMNS; i += LANES) store(blocks + offset + 4 * i, load(source + i));
    }
}
