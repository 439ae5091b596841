/* Writes a token's key and value into a page. */
#pragma once

#include "vector.h"

INLINE char *values_of(const Cache *cache, const char *page) {
    return (char *)page + (size_t)PAGE_TOKENS * cache->head_dim * element_bytes(cache->format);
}

/* Returns a page's scales: the keys', then the values'. Only 8-bit pages have them. */
INLINE float *scales_of(const Cache *cache, const char *page) {
    return (float *)(page + 2 * PAGE_TOKENS * cache->head_dim);
}

/* Converts one head to the cache's format, and returns its scale. It writes whole vectors, so `target` needs
 * room for them. */
static float encode_head(char *target, const float *values, int size, int format) {
    float top = format == INT8 ? 127 : format == FP8 ? 448.f / 256 : 65504, scale = 1;
    if (element_bytes(format) == 1) {
        Floats peaks = splat(1e-30f);
        for (int i = 0; i < size; i += LANES) peaks = larger(peaks, magnitude(load_some(values + i, size - i)));
        scale = lane_max(peaks) / top;
    }
    float inverse = 1 / scale;
    for (int i = 0; i < size; i += LANES) {
        Floats x = load_some(values + i, size - i), scaled = clamp(x * inverse, -top, top);
        uint16_t halves[LANES];
        if (format == FLOAT32) store(target + 4 * i, x);
        else if (format == FLOAT16) store_float16(target + 2 * i, scaled);
        else if (format == INT8) store_int8(target + i, low_bits(scaled + ROUNDER));
        else {
            store_float16(halves, scaled);
            for (int lane = 0; lane < LANES; lane++) target[i + lane] = (char)half_to_fp8(halves[lane]);
        }
    }
    return scale;
}

INLINE void scatter(char *target, const char *source, int count, size_t width) {
    _Pragma("GCC unroll 8") for (int i = 0; i < count; i++)
        memcpy(target + i * width * PAGE_TOKENS, source + i * width, width);
}

static void write_cache(const Cache *cache, int page_id, int slot, const float *key, const float *value) {
    char encoded[MAX_HEAD_DIM * sizeof(float)] ALIGNED, *page = cache->data + page_id * cache->page_bytes;
    size_t size = cache->head_dim, width = element_bytes(cache->format);
    float key_scale = encode_head(encoded, key, size, cache->format);
    if (width == 4) scatter(page + slot * 4, encoded, size, 4);
    else if (width == 2) scatter(page + slot * 2, encoded, size, 2);
    else scatter(page + slot, encoded, size, 1);
    float value_scale = encode_head(encoded, value, size, cache->format);
    memcpy(values_of(cache, page) + slot * size * width, encoded, size * width);
    if (width > 1) return;
    scales_of(cache, page)[slot] = key_scale;
    scales_of(cache, page)[PAGE_TOKENS + slot] = value_scale;
}
