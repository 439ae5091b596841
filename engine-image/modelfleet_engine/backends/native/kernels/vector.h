/* Eight-lane vectors that the compiler maps to whatever the including file targets.
 *
 * An isa_*.c file includes this, defines the four functions declared here, and then includes
 * multiply.h, attend.h and rows.h, which are written once in these terms. */
#pragma once

#include "scalar.h"

enum { LANES = 8 };
typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c);
INLINE Floats load_float16(const uint16_t *source);
INLINE Floats load_bfloat16(const uint16_t *source);
/* Lane i is the dot product of weights[4i..4i+3] and inputs[0..3]. Neither holds -128. */
INLINE Ints dot_quads(const int8_t *weights, const int8_t *inputs);

INLINE Floats splat(float x) { return (Floats){x, x, x, x, x, x, x, x}; }

INLINE Floats load(const float *source) {
    Floats value;
    memcpy(&value, source, sizeof value);
    return value;
}

INLINE void store(float *target, Floats value) { memcpy(target, &value, sizeof value); }

INLINE Floats load_some(const float *source, int count) {
    if (count >= LANES) return load(source);
    Floats value = {0};
    memcpy(&value, source, count * sizeof(float));
    return value;
}

INLINE void store_some(float *target, Floats value, int count) {
    if (count >= LANES) store(target, value);
    else memcpy(target, &value, count * sizeof(float));
}

INLINE Floats load_as(const void *data, size_t index, int format) {
    if (format == FLOAT32) return load((const float *)data + index);
    const uint16_t *source = (const uint16_t *)data + index;
    return format == FLOAT16 ? load_float16(source) : load_bfloat16(source);
}

INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }

INLINE float lane_sum(Floats v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

INLINE float lane_max(Floats v) {
    float result = v[0];
    UNROLL for (int i = 1; i < LANES; i++) result = v[i] > result ? v[i] : result;
    return result;
}

/* e^x to a few units in the last place. Clamping keeps results, and their products, normal. */
INLINE Floats exponential(Floats x) {
    x = choose(x > splat(80), splat(80), larger(splat(-60), x));
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f));
    Floats twos = shifted - splat(0x1.8p23f);
    /* ln 2 comes in two parts, the first short enough to multiply exactly. */
    Floats rest = multiply_add(twos, splat(-0.693359375f), x);
    rest = multiply_add(twos, splat(2.12194440e-4f), rest);
    static const float TAYLOR[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    Floats series = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = multiply_add(series, rest, splat(TAYLOR[i]));
    return series * (Floats)(((Ints)shifted - (Ints)splat(0x1.8p23f) + 127) << 23);
}
