/* The work on one token's row between matrix products. */
#pragma once

#include "vector.h"

static void normalize(float *output, const float *input, const float *weight, int size, float epsilon) {
    Floats squares = splat(0);
    for (int i = 0; i < size; i += LANES) {
        Floats x = load_some(input + i, size - i);
        squares = multiply_add(x, x, squares);
    }
    float scale = 1 / __builtin_sqrtf(lane_sum(squares) / size + epsilon);
    for (int i = 0; i < size; i++) output[i] = input[i] * scale * weight[i];
}

static void gate(float *output, const float *gates, const float *ups, int size) {
    for (int i = 0; i < size; i += LANES) {
        Floats x = load_some(gates + i, size - i);
        store_some(output + i, x / (splat(1) + exponential(-x)) * load_some(ups + i, size - i), size - i);
    }
}

INLINE void quantize_block(InputBlock *restrict output, const float *restrict input) {
    Floats peaks = splat(0);
    UNROLL for (int i = 0; i < BLOCK_COLUMNS; i += LANES)
        peaks = larger(peaks, (Floats)((Ints)load(input + i) & 0x7fffffff));
    float largest = lane_max(peaks), inverse = largest > 1e-30f ? 127 / largest : 0;
    output->scale = largest / 127;
    for (int i = 0; i < BLOCK_COLUMNS; i++) output->values[i] = (int8_t)round_small(input[i] * inverse);
}

static void quantize(InputBlock *output, const float *input, int size) {
    for (; size >= BLOCK_COLUMNS; size -= BLOCK_COLUMNS, input += BLOCK_COLUMNS) quantize_block(output++, input);
    if (size == 0) return;
    float padded[BLOCK_COLUMNS] = {0};
    memcpy(padded, input, size * sizeof(float));
    quantize_block(output, padded);
}
