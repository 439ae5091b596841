/* Builds the loops for 64-bit Arm with the dot product extension: Graviton 2, Apple M1, Raspberry Pi 5 and
 * later. */
#include "kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

#ifdef __linux__
#include <sys/auxv.h>
static int is_supported(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#elif defined __APPLE__
static int is_supported(void) { return 1; }
#else
static int is_supported(void) { return 0; }
#endif

#define NARROW_SUMS 0
enum { LANES = 4, HELD_VECTORS = 2, HELD_COLUMNS = 8, SPAN_VECTORS = 4, SIGNED_CODES = 1 };

#include "vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE float lane_sum(Floats x) { return vaddvq_f32(x); }
INLINE float lane_max(Floats x) { return vmaxvq_f32(x); }

INLINE int16x4_t load_bytes(const void *source) {
    uint32_t bytes;
    memcpy(&bytes, source, sizeof bytes);
    return vget_low_s16(vmovl_s8(vcreate_s8(bytes)));
}

INLINE Floats load_float16(const void *source) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source))); }
INLINE Floats load_bfloat16(const void *source) { return (Floats)vshll_n_u16(vld1_u16(source), 16); }
INLINE Floats load_int8(const void *source) { return vcvtq_f32_s32(vmovl_s16(load_bytes(source))); }

INLINE Floats load_fp8(const void *source) {
    return vcvt_f32_f16(vreinterpret_f16_u16((uint16x4_t)load_bytes(source) << 7 & 0xbfff));
}

INLINE void store_float16(void *target, Floats x) { vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

INLINE void store_int8(void *target, Ints x) {
    int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x)));
    memcpy(target, &bytes, LANES);
}

/* This is assembly because compilers disagree on how one function may use an extension, and assemblers don't. */
INLINE Ints add_quad(Ints sums, Bits codes, int32_t quad) {
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(codes), "w"(quad));
    return sums;
}

#include "loops.h"

const Isa ISA_NEON = ISA("neon");
#endif
