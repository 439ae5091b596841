/* For any processor: the compiler turns these into SSE2, NEON or scalar code. */
#include "vector.h"

enum { FLOAT_TILE_TOKENS = 2, INT8_TILE_TOKENS = 2 };

typedef uint16_t Shorts __attribute__((vector_size(16)));
typedef uint32_t Bits __attribute__((vector_size(32)));
typedef int16_t Pairs __attribute__((vector_size(32)));
typedef uint16_t PairBits __attribute__((vector_size(32)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Bits widen(const uint16_t *source) {
    Shorts shorts;
    memcpy(&shorts, source, sizeof shorts);
    return __builtin_convertvector(shorts, Bits);
}

INLINE Floats load_bfloat16(const uint16_t *source) { return (Floats)(widen(source) << 16); }

INLINE Floats load_float16(const uint16_t *source) {
    Bits bits = widen(source);
    Floats magnitude = (Floats)((bits & 0x7fff) << 13) * splat(0x1p112f);
    return (Floats)((Bits)magnitude | (bits & 0x8000) << 16);
}

INLINE Ints dot_quads(const int8_t *weights, const int8_t *inputs) {
    Pairs w;
    uint32_t quad;
    memcpy(&w, weights, sizeof w);
    memcpy(&quad, inputs, sizeof quad);
    Pairs x = (Pairs)((Bits){0} + quad);
    /* Two products of magnitudes up to 127 fit in 16 bits. */
    Pairs sums = (w >> 8) * (x >> 8) + ((Pairs)((PairBits)w << 8) >> 8) * ((Pairs)((PairBits)x << 8) >> 8);
    return ((Ints)sums >> 16) + ((Ints)((Bits)sums << 16) >> 16);
}

#include "attend.h"
#include "multiply.h"
#include "rows.h"

static int is_supported(void) { return 1; }

const Isa ISA_PORTABLE = {"portable", is_supported, multiply, attend, normalize, gate, quantize};
