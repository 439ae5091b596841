/* For x86-64 with AVX2, FMA and F16C. Only this file's kernels are compiled for them. */
#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

static int is_supported(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "vector.h"

enum { FLOAT_TILE_TOKENS = 6, INT8_TILE_TOKENS = 4 };

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Floats load_float16(const uint16_t *source) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)source)); }

INLINE Floats load_bfloat16(const uint16_t *source) {
    return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)source)), 16);
}

INLINE Ints dot_quads(const int8_t *weights, const int8_t *inputs) {
    int32_t quad;
    memcpy(&quad, inputs, sizeof quad);
    __m256i w = _mm256_loadu_si256((const void *)weights);
    /* The instruction wants one side unsigned, so the inputs take the weights' signs. */
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(_mm256_set1_epi32(quad), w));
    return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

#include "attend.h"
#include "multiply.h"
#include "rows.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const Isa ISA_AVX2 = {"avx2", is_supported, multiply, attend, normalize, gate, quantize};
#endif
