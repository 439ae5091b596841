/* 16-bit floats one at a time, with no help from the processor or the compiler. */
#pragma once

#include "kernels.h"

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float from_half(uint16_t half) {
    /* Multiplying moves the exponent's bias, and normalises a subnormal on the way. */
    float magnitude = from_bits((uint32_t)(half & 0x7fff) << 13) * 0x1p112f;
    return half & 0x8000 ? -magnitude : magnitude;
}

/* Rounds to the nearest even and saturates, so a stored half is always finite. */
INLINE uint16_t to_half(float value) {
    uint32_t sign = to_bits(value) >> 16 & 0x8000, bits = to_bits(value) & 0x7fffffff;
    if (bits >= to_bits(65504.0f)) return sign | 0x7bff;
    /* The last place of 0.5 is worth one subnormal half. */
    if (bits < to_bits(0x1p-14f)) return sign | (to_bits(from_bits(bits) + 0.5f) - to_bits(0.5f));
    return sign | ((bits + 0xfff + (bits >> 13 & 1) - (112u << 23)) >> 13);
}

INLINE float read_element(const void *data, size_t index, int format) {
    if (format == FLOAT32) return ((const float *)data)[index];
    uint16_t bits = ((const uint16_t *)data)[index];
    return format == FLOAT16 ? from_half(bits) : from_bits((uint32_t)bits << 16);
}

/* Rounds to the nearest even, for magnitudes under 2^22, in a way that compilers vectorise. */
INLINE int32_t round_small(float value) { return (int32_t)(to_bits(value + 0x1.8p23f) - to_bits(0x1.8p23f)); }
