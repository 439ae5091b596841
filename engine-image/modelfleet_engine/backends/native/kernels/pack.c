/* Moves rows between a checkpoint's order and panels. */
#include "scalar.h"

static Int8Block *int8_panel(const Matrix *matrix, int row) {
    return (Int8Block *)matrix->data + (size_t)(row / PANEL_ROWS) * divide_up(matrix->columns, BLOCK_COLUMNS);
}

static size_t first_element(const Matrix *matrix, int row) {
    return (size_t)(row / PANEL_ROWS) * matrix->columns * PANEL_ROWS + row % PANEL_ROWS;
}

INLINE void quantize_row(const Matrix *matrix, int row, const void *source, int format) {
    Int8Block *block = int8_panel(matrix, row);
    for (int first = 0; first < matrix->columns; first += BLOCK_COLUMNS, block++) {
        float values[BLOCK_COLUMNS] = {0};
        int count = smaller(BLOCK_COLUMNS, matrix->columns - first);
        for (int i = 0; i < count; i++) values[i] = read_element(source, first + i, format);
        int32_t largest_bits = 0; /* Magnitudes sort as their bits do. */
        for (int i = 0; i < BLOCK_COLUMNS; i++) {
            int32_t bits = to_bits(values[i]) & 0x7fffffff;
            largest_bits = bits > largest_bits ? bits : largest_bits;
        }
        float largest = from_bits(largest_bits), inverse = largest > 1e-30f ? 127 / largest : 0;
        int8_t rounded[BLOCK_COLUMNS];
        for (int i = 0; i < BLOCK_COLUMNS; i++) rounded[i] = (int8_t)round_small(values[i] * inverse);
        for (int i = 0; i < BLOCK_COLUMNS; i += 4) memcpy(block->values[i / 4][row % PANEL_ROWS], rounded + i, 4);
        block->scales[row % PANEL_ROWS] = to_half(largest / 127);
    }
}

INLINE void pack_row(const Matrix *matrix, int row, const char *source, int format) {
    if (matrix->format == INT8) {
        quantize_row(matrix, row, source, format);
        return;
    }
    size_t width = element_bytes(format);
    char *target = (char *)matrix->data + first_element(matrix, row) * width;
    for (int column = 0; column < matrix->columns; column++)
        memcpy(target + column * width * PANEL_ROWS, source + column * width, width);
}

/* The matrix starts zeroed, and is either INT8 or of the source's format. */
void mf_pack(const Matrix *matrix, int first_row, int rows, const void *source, int source_format) {
    for (int row = 0; row < rows; row++) {
        const char *values = (const char *)source + (size_t)row * matrix->columns * element_bytes(source_format);
        if (source_format == FLOAT32) pack_row(matrix, first_row + row, values, FLOAT32);
        if (source_format == FLOAT16) pack_row(matrix, first_row + row, values, FLOAT16);
        if (source_format == BFLOAT16) pack_row(matrix, first_row + row, values, BFLOAT16);
    }
}

void mf_unpack_row(const Matrix *matrix, int row, float *output) {
    for (int column = 0; column < matrix->columns; column++) {
        if (matrix->format == INT8) {
            const Int8Block *block = int8_panel(matrix, row) + column / BLOCK_COLUMNS;
            int8_t value = block->values[column % BLOCK_COLUMNS / 4][row % PANEL_ROWS][column % 4];
            output[column] = value * from_half(block->scales[row % PANEL_ROWS]);
        } else {
            size_t index = first_element(matrix, row) + (size_t)column * PANEL_ROWS;
            output[column] = read_element(matrix->data, index, matrix->format);
        }
    }
}
