/* Converts 16-bit and 8-bit floats one at a time, with no help from the processor or the compiler. */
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

/* Converts to float16, rounding to the nearest even. It saturates, so a stored half is always finite. */
INLINE uint16_t to_half(float value) {
    uint32_t sign = to_bits(value) >> 16 & 0x8000, bits = to_bits(value) & 0x7fffffff;
    if (bits >= to_bits(65504.0f)) return sign | 0x7bff;
    /* The last place of 0.5 is worth one subnormal half. */
    if (bits < to_bits(0x1p-14f)) return sign | (to_bits(from_bits(bits) + 0.5f) - to_bits(0.5f));
    return sign | ((bits + 0xfff + (bits >> 13 & 1) - (112u << 23)) >> 13);
}

/* Converts an e4m3 number to a float16 256 times smaller, which has the same exponent and fraction bits. */
INLINE uint16_t fp8_to_half(uint8_t code) { return (code & 0x80) << 8 | (code & 0x7f) << 7; }

INLINE uint8_t half_to_fp8(uint16_t half) {
    return (half >> 8 & 0x80) | ((half & 0x7fff) + 0x3f + (half >> 7 & 1)) >> 7;
}

/* Reads one element as a float. An 8-bit element is read without its scale. */
INLINE float read_element(const void *data, size_t index, int format) {
    switch (format) {
    case FLOAT32: return ((const float *)data)[index];
    case FLOAT16: return from_half(((const uint16_t *)data)[index]);
    case BFLOAT16: return from_bits((uint32_t)((const uint16_t *)data)[index] << 16);
    case FP8: return from_half(fp8_to_half(((const uint8_t *)data)[index]));
    default: return ((const int8_t *)data)[index];
    }
}
