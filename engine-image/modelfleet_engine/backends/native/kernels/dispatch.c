/* Picks an instruction set. */
#include "kernels.h"

static const Isa *const FASTEST_FIRST[] = {
#ifdef __x86_64__
    &ISA_AVX512,
    &ISA_AVX2,
#endif
#ifdef __aarch64__
    &ISA_NEON,
#endif
    &ISA_PORTABLE,
};

/* Returns the index-th fastest instruction set that this processor runs, or NULL after the last. */
const Isa *mf_isa(int index) {
    for (size_t i = 0; i < sizeof FASTEST_FIRST / sizeof *FASTEST_FIRST; i++)
        if (FASTEST_FIRST[i]->is_supported() && index-- == 0) return FASTEST_FIRST[i];
    return NULL;
}

const char *mf_isa_name(const Isa *isa) { return isa->name; }
