/* Builds the loops for any processor. The compiler turns them into SSE2, NEON or scalar code. */
#define NARROW_SUMS 1
enum { LANES = 4, HELD_VECTORS = 1, HELD_COLUMNS = 4, SPAN_VECTORS = 4, SIGNED_CODES = 0 };

#include "vector.h"

typedef uint16_t Halves __attribute__((vector_size(LANES * 2)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));
typedef int16_t Pairs __attribute__((vector_size(LANES * 4)));
typedef uint16_t PairBits __attribute__((vector_size(LANES * 4)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE float lane_sum(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }

INLINE float lane_max(Floats x) {
    x = larger(x, (Floats){x[2], x[3], x[0], x[1]});
    return x[0] > x[1] ? x[0] : x[1];
}

INLINE Bits widen_halves(const void *source) {
    Halves halves;
    memcpy(&halves, source, sizeof halves);
    return __builtin_convertvector(halves, Bits);
}

INLINE Ints widen_bytes(const void *source) {
    Bytes bytes;
    memcpy(&bytes, source, sizeof bytes);
    return __builtin_convertvector(bytes, Ints);
}

INLINE Floats from_halves(Bits bits) {
    return (Floats)((Bits)((Floats)((bits & 0x7fff) << 13) * 0x1p112f) | (bits & 0x8000) << 16);
}

INLINE Floats load_float16(const void *source) { return from_halves(widen_halves(source)); }
INLINE Floats load_bfloat16(const void *source) { return (Floats)(widen_halves(source) << 16); }
INLINE Floats load_int8(const void *source) { return __builtin_convertvector(widen_bytes(source), Floats); }
INLINE Floats load_fp8(const void *source) { return from_halves((Bits)widen_bytes(source) << 7 & 0xbfff); }

INLINE void store_float16(void *target, Floats x) {
    Halves halves = {to_half(x[0]), to_half(x[1]), to_half(x[2]), to_half(x[3])};
    memcpy(target, &halves, sizeof halves);
}

INLINE void store_int8(void *target, Ints x) {
    Bytes bytes = __builtin_convertvector(x, Bytes);
    memcpy(target, &bytes, sizeof bytes);
}

INLINE Ints add_quad(Ints sums, Bits codes, int32_t quad) {
    PairBits w = (PairBits)codes, x = (PairBits)((Ints){0} + quad);
    return (Ints)((PairBits)sums + (w >> 8) * (PairBits)((Pairs)x >> 8) + (w & 255) * (PairBits)((Pairs)(x << 8) >> 8));
}

INLINE Ints widen_sums(Ints sums) { return (sums >> 16) + ((Ints)((Bits)sums << 16) >> 16); }
INLINE Floats add_across_quads(Floats x) { return x; }

#include "loops.h"

static int is_supported(void) { return 1; }

const Isa ISA_PORTABLE = ISA("portable");
