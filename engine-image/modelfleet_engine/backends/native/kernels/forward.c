/* The decoder's forward pass, in one call, so that Python's lock is given up once a step. */
#include <math.h>

#include "scalar.h"

enum { ROWS_PER_TASK = 4 };

typedef struct Pass Pass;
typedef void (*RowStep)(const Pass *, size_t row);

struct Pass {
    const Runtime *runtime;
    const Model *model;
    const Batch *batch;
    int layer, rows;
    RowStep step;
    const Matrix *matrix; /* The product whose input is being made. */
};

static void step_rows(const void *context, int index) {
    const Pass *pass = context;
    for (int row = index * ROWS_PER_TASK; row < smaller((index + 1) * ROWS_PER_TASK, pass->rows); row++)
        pass->step(pass, row);
}

static void for_each_row(Pass *pass, RowStep step) {
    pass->step = step;
    pool_run(pass->runtime->pool, step_rows, pass, divide_up(pass->rows, ROWS_PER_TASK));
}

static float *input_row(const Pass *pass, size_t row) { return pass->model->input + row * pass->matrix->columns; }

static void finish_input(const Pass *pass, size_t row) {
    if (pass->matrix->format != INT8) return;
    int size = pass->matrix->columns;
    pass->runtime->isa->quantize(pass->model->blocks + row * divide_up(size, BLOCK_COLUMNS), input_row(pass, row), size);
}

/* Makes each row's input with `prepare`, then multiplies. */
static void project(Pass *pass, RowStep prepare, const Matrix *matrix, float *output) {
    const Model *model = pass->model;
    pass->matrix = matrix;
    for_each_row(pass, prepare);
    Product product = {matrix, model->input, model->blocks, output, pass->rows, output == model->residual};
    mf_multiply(pass->runtime, &product);
}

static void embed(const Pass *pass, size_t token) {
    const Model *model = pass->model;
    mf_unpack_row(&model->embedding, pass->batch->token_ids[token], model->residual + token * model->embedding.columns);
    int half = model->head_dim / 2;
    float *rotation = model->rotations + token * model->head_dim;
    for (int i = 0; i < half; i++) {
        float angle = pass->batch->positions[token] * model->inverse_frequencies[i];
        rotation[i] = cosf(angle);
        rotation[half + i] = sinf(angle);
    }
}

static void normalize_into(const Pass *pass, size_t row, size_t token, const float *weight) {
    int size = pass->matrix->columns;
    const float *residual = pass->model->residual + token * size;
    pass->runtime->isa->normalize(input_row(pass, row), residual, weight, size, pass->model->norm_epsilon);
    finish_input(pass, row);
}

static void normalize_for_attention(const Pass *pass, size_t token) {
    normalize_into(pass, token, token, pass->model->layers[pass->layer].attention_norm);
}

static void normalize_for_mlp(const Pass *pass, size_t token) {
    normalize_into(pass, token, token, pass->model->layers[pass->layer].mlp_norm);
}

static void normalize_for_head(const Pass *pass, size_t row) {
    normalize_into(pass, row, pass->batch->output_tokens[row], pass->model->final_norm);
}

static void apply_gate(const Pass *pass, size_t token) {
    int size = pass->matrix->columns;
    const float *gates = pass->model->output + token * 2 * size;
    pass->runtime->isa->gate(input_row(pass, token), gates, gates + size, size);
    finish_input(pass, token);
}

static size_t page_bytes(const Model *model) {
    return 2 * PAGE_TOKENS * model->head_dim * element_bytes(model->kv_format);
}

static char *cache_of(const Pass *pass, int kv_head) {
    const Model *model = pass->model;
    return model->cache + ((size_t)pass->layer * model->kv_heads + kv_head) * model->page_count * page_bytes(model);
}

static float *qkv_row(const Model *model, size_t token) {
    return model->output + token * (model->heads + 2 * model->kv_heads) * model->head_dim;
}

static void write_cache(char *page, int first, int stride, const float *values, int count, int format) {
    if (format == FLOAT32)
        for (int i = 0; i < count; i++) ((float *)page)[first + i * stride] = values[i];
    else
        for (int i = 0; i < count; i++) ((uint16_t *)page)[first + i * stride] = to_half(values[i]);
}

static void rotate_and_cache(const Pass *pass, size_t token) {
    const Model *model = pass->model;
    int size = model->head_dim, half = size / 2, position = pass->batch->positions[token];
    const float *cosines = model->rotations + token * size, *sines = cosines + half;
    float *qkv = qkv_row(model, token);
    for (float *x = qkv; x < qkv + (model->heads + model->kv_heads) * size; x += size)
        for (int i = 0; i < half; i++) {
            float first = x[i], second = x[half + i];
            x[i] = first * cosines[i] - second * sines[i];
            x[half + i] = second * cosines[i] + first * sines[i];
        }
    int page_id = pass->batch->pages[pass->batch->page_offsets[token] + position / PAGE_TOKENS];
    int slot = position % PAGE_TOKENS;
    for (int head = 0; head < model->kv_heads; head++) {
        char *page = cache_of(pass, head) + page_id * page_bytes(model);
        const float *key = qkv + (model->heads + head) * size, *value = key + model->kv_heads * size;
        write_cache(page, slot, PAGE_TOKENS, key, size, model->kv_format);
        write_cache(page, (PAGE_TOKENS + slot) * size, 1, value, size, model->kv_format);
    }
}

static void attend_group(const void *context, int index) {
    const Pass *pass = context;
    const Model *model = pass->model;
    /* Neighbouring tasks are one head's neighbouring tokens, which read the same pages. */
    int kv_head = index / pass->rows, group = model->heads / model->kv_heads;
    size_t token = index % pass->rows, offset = kv_head * group * model->head_dim;
    Attention attention = {
        .queries = qkv_row(model, token) + offset,
        .output = model->input + token * model->heads * model->head_dim + offset,
        .cache = cache_of(pass, kv_head),
        .page_stride_bytes = page_bytes(model),
        .pages = pass->batch->pages + pass->batch->page_offsets[token],
        .context_tokens = pass->batch->positions[token] + 1,
        .heads = group,
        .head_dim = model->head_dim,
        .format = model->kv_format,
    };
    pass->runtime->isa->attend(&attention);
}

/* Writes the batch's keys and values, and a row of model->logits for each of its output tokens. */
void mf_forward(const Runtime *runtime, const Model *model, const Batch *batch) {
    Pass pass = {.runtime = runtime, .model = model, .batch = batch, .rows = batch->tokens};
    for_each_row(&pass, embed);
    for (; pass.layer < model->layer_count; pass.layer++) {
        const Layer *layer = &model->layers[pass.layer];
        project(&pass, normalize_for_attention, &layer->qkv, model->output);
        for_each_row(&pass, rotate_and_cache);
        pool_run(runtime->pool, attend_group, &pass, batch->tokens * model->kv_heads);
        project(&pass, finish_input, &layer->attention_output, model->residual);
        project(&pass, normalize_for_mlp, &layer->gate_up, model->output);
        project(&pass, apply_gate, &layer->down, model->residual);
    }
    pass.rows = batch->outputs;
    project(&pass, normalize_for_head, &model->head, model->logits);
}
