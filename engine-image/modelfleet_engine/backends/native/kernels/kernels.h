/* The types that the kernels share. library.py mirrors those that cross into Python. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

/* The first three are also in footprint.py. */
enum { PAGE_TOKENS = 16, PANEL_ROWS = 16, BLOCK_COLUMNS = 32 };
enum { FLOAT32, FLOAT16, BFLOAT16, INT8 };

/* A matrix is a run of panels of 16 rows, so that one vector holds one column of many outputs and
 * no product needs a horizontal sum. A float panel is [column][row]; an int8 panel is Int8Blocks. */
typedef struct {
    void *data;
    int32_t format, rows, columns;
} Matrix;

typedef struct {
    int8_t values[BLOCK_COLUMNS / 4][PANEL_ROWS][4];
    uint16_t scales[PANEL_ROWS]; /* float16 */
} Int8Block;

typedef struct {
    float scale;
    int8_t values[BLOCK_COLUMNS];
} InputBlock;

/* output[token][row] (+)= matrix[row] . input[token]. An int8 matrix reads `blocks`, not `input`. */
typedef struct {
    const Matrix *matrix;
    const float *input;
    const InputBlock *blocks;
    float *output;
    int32_t tokens, accumulate;
} Product;

/* One token's query heads that share a KV head. A page is keys [dim][slot], then values [slot][dim]. */
typedef struct {
    const float *queries;
    float *output;
    const char *cache; /* This layer and head's part of page 0. */
    size_t page_stride_bytes;
    const int32_t *pages;
    int32_t context_tokens, heads, head_dim, format;
} Attention;

/* The inner loops for one instruction set. A token's result never depends on the rest of its batch. */
typedef struct {
    const char *name;
    int (*is_supported)(void);
    void (*multiply)(const Product *, int panel, int first_token, int end_token);
    void (*attend)(const Attention *);
    void (*normalize)(float *output, const float *input, const float *weight, int size, float epsilon);
    void (*gate)(float *output, const float *gates, const float *ups, int size);
    void (*quantize)(InputBlock *output, const float *input, int size);
} Isa;

extern const Isa ISA_AVX2, ISA_PORTABLE;

typedef struct Pool Pool;
typedef void (*Task)(const void *context, int index);

typedef struct {
    const Isa *isa;
    Pool *pool;
} Runtime;

typedef struct {
    const float *attention_norm, *mlp_norm;
    Matrix qkv, attention_output, gate_up, down;
} Layer;

typedef struct {
    int32_t layer_count, heads, kv_heads, head_dim, kv_format, page_count;
    float norm_epsilon;
    const float *inverse_frequencies, *final_norm;
    const Layer *layers;
    Matrix embedding, head;
    char *cache; /* [layer][kv head][page] */
    float *residual, *input, *output, *rotations, *logits;
    InputBlock *blocks;
} Model;

/* A ragged batch, token by token. Token t's pages start at pages[page_offsets[t]]. */
typedef struct {
    int32_t tokens, outputs;
    const int32_t *token_ids, *positions, *page_offsets, *pages, *output_tokens;
} Batch;

EXPORT const Isa *mf_isa(int index);
EXPORT const char *mf_isa_name(const Isa *);
EXPORT Pool *mf_pool_start(int threads);
EXPORT void mf_pool_stop(Pool *);
EXPORT void mf_pack(const Matrix *, int first_row, int rows, const void *source, int source_format);
EXPORT void mf_unpack_row(const Matrix *, int row, float *output);
EXPORT void mf_multiply(const Runtime *, const Product *);
EXPORT void mf_quantize(const Runtime *, InputBlock *output, const float *input, int size);
EXPORT void mf_forward(const Runtime *, const Model *, const Batch *);

void pool_run(Pool *, Task, const void *context, int count);

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
INLINE size_t element_bytes(int format) { return format == FLOAT32 ? 4 : 2; }
