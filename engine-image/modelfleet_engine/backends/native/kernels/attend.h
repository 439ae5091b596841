/* Paged attention for one token. The context goes by in fixed spans with a running softmax, so
 * memory doesn't grow with its length. Heads that share keys and values read them together. */
#pragma once

#include "vector.h"

enum { SPAN_TOKENS = 16 * PAGE_TOKENS, TILE_HEADS = 4 };

INLINE const char *page_at(const Attention *a, int position) {
    return a->cache + a->pages[position / PAGE_TOKENS] * a->page_stride_bytes;
}

INLINE void score_span(const Attention *a, int first, int count, float scores[][SPAN_TOKENS], int heads, int format) {
    Floats scale = splat(1 / __builtin_sqrtf(a->head_dim));
    for (int offset = 0; offset < count; offset += PAGE_TOKENS) {
        const char *keys = page_at(a, first + offset);
        Floats sums[TILE_HEADS][2];
        UNROLL for (int h = 0; h < heads; h++) sums[h][0] = sums[h][1] = splat(0);
        for (int d = 0; d < a->head_dim; d++) {
            /* The page's values follow its keys, and are wanted next. */
            __builtin_prefetch(keys + (a->head_dim + d) * PAGE_TOKENS * element_bytes(format));
            Floats low = load_as(keys, d * PAGE_TOKENS, format), high = load_as(keys, d * PAGE_TOKENS + LANES, format);
            UNROLL for (int h = 0; h < heads; h++) {
                Floats query = splat(a->queries[h * a->head_dim + d]);
                sums[h][0] = multiply_add(low, query, sums[h][0]);
                sums[h][1] = multiply_add(high, query, sums[h][1]);
            }
        }
        UNROLL for (int h = 0; h < heads; h++) {
            store(scores[h] + offset, sums[h][0] * scale);
            store(scores[h] + offset + LANES, sums[h][1] * scale);
        }
    }
}

/* Turns scores into weights, and rescales what earlier spans gave if this one has a new peak. */
INLINE void weigh_span(float *scores, int count, float *peak, float *total, float *output, int head_dim) {
    /* The last page's other slots hold later tokens, or another request's. */
    for (int i = count; i % LANES; i++) scores[i] = -__builtin_inff();
    Floats peaks = splat(*peak), sums = splat(0);
    for (int i = 0; i < count; i += LANES) peaks = larger(peaks, load(scores + i));
    float new_peak = lane_max(peaks), shrink = exponential(splat(*peak - new_peak))[0];
    for (int i = 0; i < count; i += LANES) {
        Floats weights = exponential(load(scores + i) - splat(new_peak));
        store(scores + i, weights);
        sums += weights;
    }
    for (int d = 0; d < head_dim; d++) output[d] *= shrink;
    *total = *total * shrink + lane_sum(sums);
    *peak = new_peak;
}

INLINE void mix_span(const Attention *a, int first, int count, float weights[][SPAN_TOKENS], int heads, int format) {
    int size = a->head_dim, d = 0;
    for (; d + 2 * LANES <= size; d += 2 * LANES) {
        Floats sums[TILE_HEADS][2];
        UNROLL for (int h = 0; h < heads; h++) {
            sums[h][0] = load(a->output + h * size + d);
            sums[h][1] = load(a->output + h * size + d + LANES);
        }
        for (int offset = 0; offset < count; offset += PAGE_TOKENS) {
            const char *page = page_at(a, first + offset);
            size_t index = PAGE_TOKENS * size + d;
            for (int i = offset; i < smaller(offset + PAGE_TOKENS, count); i++, index += size) {
                Floats low = load_as(page, index, format), high = load_as(page, index + LANES, format);
                UNROLL for (int h = 0; h < heads; h++) {
                    sums[h][0] = multiply_add(low, splat(weights[h][i]), sums[h][0]);
                    sums[h][1] = multiply_add(high, splat(weights[h][i]), sums[h][1]);
                }
            }
        }
        UNROLL for (int h = 0; h < heads; h++) {
            store(a->output + h * size + d, sums[h][0]);
            store(a->output + h * size + d + LANES, sums[h][1]);
        }
    }
    for (; d < size; d++)
        for (int i = 0; i < count; i++) {
            float value = read_element(page_at(a, first + i), (PAGE_TOKENS + i % PAGE_TOKENS) * size + d, format);
            for (int h = 0; h < heads; h++) a->output[h * size + d] += weights[h][i] * value;
        }
}

INLINE void attend_tile(const Attention *a, int heads, int format) {
    float scores[TILE_HEADS][SPAN_TOKENS], peaks[TILE_HEADS], totals[TILE_HEADS] = {0};
    for (int h = 0; h < heads; h++) peaks[h] = -__builtin_inff();
    memset(a->output, 0, sizeof(float) * heads * a->head_dim);
    for (int first = 0; first < a->context_tokens; first += SPAN_TOKENS) {
        int count = smaller(SPAN_TOKENS, a->context_tokens - first);
        score_span(a, first, count, scores, heads, format);
        for (int h = 0; h < heads; h++)
            weigh_span(scores[h], count, peaks + h, totals + h, a->output + h * a->head_dim, a->head_dim);
        mix_span(a, first, count, scores, heads, format);
    }
    for (int h = 0; h < heads; h++)
        for (int d = 0; d < a->head_dim; d++) a->output[h * a->head_dim + d] /= totals[h];
}

INLINE void attend_as(const Attention *group, int format) {
    for (int head = 0; head < group->heads; head += TILE_HEADS) {
        Attention tile = *group;
        tile.queries += head * group->head_dim;
        tile.output += head * group->head_dim;
        switch (group->heads - head) {
        case 1: attend_tile(&tile, 1, format); break;
        case 2: attend_tile(&tile, 2, format); break;
        case 3: attend_tile(&tile, 3, format); break;
        default: attend_tile(&tile, TILE_HEADS, format);
        }
    }
}

static void attend(const Attention *group) {
    if (group->format == FLOAT32) attend_as(group, FLOAT32);
    else attend_as(group, FLOAT16);
}
