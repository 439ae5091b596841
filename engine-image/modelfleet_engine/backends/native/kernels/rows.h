/* Computes the steps between matrix products: the norm, the activation and the rotary embedding. */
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

/* Applies the rotary embedding to a head, in place. `rotation` is the cosines, then the sines. */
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
