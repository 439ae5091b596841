/* One panel times some tokens, in register tiles. The including file sets the tiles' heights,
 * FLOAT_TILE_TOKENS and INT8_TILE_TOKENS. Every height adds up its columns in the same order. */
#pragma once

#include "vector.h"

enum { MAX_TILE_TOKENS = 6, PREFETCH_BYTES = 2048 };

INLINE void write_tile(const Product *product, int panel, int first_token, int tokens, Floats sums[][2]) {
    int rows = product->matrix->rows;
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int half = 0; half < 2; half++) {
        int row = panel * PANEL_ROWS + half * LANES;
        if (row >= rows) continue;
        float *target = product->output + (size_t)(first_token + t) * rows + row;
        Floats value = sums[t][half];
        store_some(target, product->accumulate ? value + load_some(target, rows - row) : value, rows - row);
    }
}

INLINE void float_tile(const Product *product, int panel, int first_token, int tokens, int format) {
    size_t columns = product->matrix->columns, column_bytes = PANEL_ROWS * element_bytes(format);
    const char *weights = (const char *)product->matrix->data + panel * columns * column_bytes;
    const float *input = product->input + first_token * columns;
    Floats sums[MAX_TILE_TOKENS][2];
    UNROLL for (int t = 0; t < tokens; t++) sums[t][0] = sums[t][1] = splat(0);
    for (size_t column = 0; column < columns; column++, weights += column_bytes) {
        __builtin_prefetch((const void *)((uintptr_t)weights + PREFETCH_BYTES));
        Floats low = load_as(weights, 0, format), high = load_as(weights, LANES, format);
        UNROLL for (int t = 0; t < tokens; t++) {
            Floats x = splat(input[t * columns + column]);
            sums[t][0] = multiply_add(low, x, sums[t][0]);
            sums[t][1] = multiply_add(high, x, sums[t][1]);
        }
    }
    write_tile(product, panel, first_token, tokens, sums);
}

INLINE void int8_tile(const Product *product, int panel, int first_token, int tokens) {
    size_t blocks = divide_up(product->matrix->columns, BLOCK_COLUMNS);
    const Int8Block *weights = (const Int8Block *)product->matrix->data + panel * blocks;
    const InputBlock *input = product->blocks + first_token * blocks;
    Floats sums[MAX_TILE_TOKENS][2];
    UNROLL for (int t = 0; t < tokens; t++) sums[t][0] = sums[t][1] = splat(0);
    for (size_t block = 0; block < blocks; block++, weights++, input++) {
        Ints dots[MAX_TILE_TOKENS][2];
        UNROLL for (int t = 0; t < tokens; t++) dots[t][0] = dots[t][1] = (Ints){0};
        /* Unrolled, the compiler reorders these sums and runs out of registers. */
        _Pragma("GCC unroll 1") for (int quad = 0; quad < BLOCK_COLUMNS / 4; quad++) {
            const int8_t *values = (const int8_t *)weights + quad * sizeof weights->values[0];
            __builtin_prefetch((const void *)((uintptr_t)values + PREFETCH_BYTES));
            UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int half = 0; half < 2; half++)
                dots[t][half] += dot_quads(values + half * LANES * 4, input[t * blocks].values + quad * 4);
        }
        UNROLL for (int half = 0; half < 2; half++) {
            Floats scales = load_float16(weights->scales + half * LANES);
            UNROLL for (int t = 0; t < tokens; t++) {
                Floats dot = __builtin_convertvector(dots[t][half], Floats);
                sums[t][half] = multiply_add(dot, scales * splat(input[t * blocks].scale), sums[t][half]);
            }
        }
    }
    write_tile(product, panel, first_token, tokens, sums);
}

INLINE void tile(const Product *product, int panel, int first_token, int tokens, int format) {
    if (format == INT8) int8_tile(product, panel, first_token, tokens);
    else float_tile(product, panel, first_token, tokens, format);
}

INLINE void multiply_as(const Product *product, int panel, int token, int end_token, int format) {
    const int height = format == INT8 ? INT8_TILE_TOKENS : FLOAT_TILE_TOKENS;
    for (; token + height <= end_token; token += height) tile(product, panel, token, height, format);
    /* A constant height lets each copy keep its sums in registers. */
    int rest = end_token - token;
    if (rest == 1 && height > 1) tile(product, panel, token, 1, format);
    if (rest == 2 && height > 2) tile(product, panel, token, 2, format);
    if (rest == 3 && height > 3) tile(product, panel, token, 3, format);
    if (rest == 4 && height > 4) tile(product, panel, token, 4, format);
    if (rest == 5 && height > 5) tile(product, panel, token, 5, format);
}

static void multiply(const Product *product, int panel, int first_token, int end_token) {
    switch (product->matrix->format) {
    case FLOAT32: multiply_as(product, panel, first_token, end_token, FLOAT32); break;
    case FLOAT16: multiply_as(product, panel, first_token, end_token, FLOAT16); break;
    case BFLOAT16: multiply_as(product, panel, first_token, end_token, BFLOAT16); break;
    case INT8: multiply_as(product, panel, first_token, end_token, INT8); break;
    }
}
