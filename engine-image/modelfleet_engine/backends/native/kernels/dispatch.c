/* Picks an instruction set, and spreads a matrix product over the threads. */
#include "kernels.h"

static const Isa *const FASTEST_FIRST[] = {
#ifdef __x86_64__
    &ISA_AVX2,
#endif
    &ISA_PORTABLE,
};

/* The index-th fastest that this processor runs, or NULL after the last. */
const Isa *mf_isa(int index) {
    for (size_t i = 0; i < sizeof FASTEST_FIRST / sizeof *FASTEST_FIRST; i++)
        if (FASTEST_FIRST[i]->is_supported() && index-- == 0) return FASTEST_FIRST[i];
    return NULL;
}

const char *mf_isa_name(const Isa *isa) { return isa->name; }

/* A task's tokens stay in L2 while its panels stream past. 48 is a whole number of any tile. */
enum { TASK_PANELS = 6, TASK_TOKENS = 48 };

typedef struct {
    const Isa *isa;
    const Product *product;
    int panels, panel_groups;
} Split;

static void multiply_part(const void *context, int index) {
    const Split *split = context;
    int panel = index % split->panel_groups * TASK_PANELS, token = index / split->panel_groups * TASK_TOKENS;
    for (int end = smaller(panel + TASK_PANELS, split->panels); panel < end; panel++)
        split->isa->multiply(split->product, panel, token, smaller(token + TASK_TOKENS, split->product->tokens));
}

void mf_multiply(const Runtime *runtime, const Product *product) {
    int panels = divide_up(product->matrix->rows, PANEL_ROWS);
    Split split = {runtime->isa, product, panels, divide_up(panels, TASK_PANELS)};
    pool_run(runtime->pool, multiply_part, &split, split.panel_groups * divide_up(product->tokens, TASK_TOKENS));
}

void mf_quantize(const Runtime *runtime, InputBlock *output, const float *input, int size) {
    runtime->isa->quantize(output, input, size);
}
