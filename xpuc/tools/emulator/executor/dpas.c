// The matrix unit: destination = sources[0] + sources[2] x sources[1], summed in float32.
//
// The left operand is row-major. The right one has a register for each pair of steps along the depth, in which
// a column's two elements share a word. The result has a register for each row.

#include <immintrin.h>

#include "thread.h"

enum { DEPTH = 16, MOST_ROWS = 8, MOST_COLUMNS = 16 };

static void widen(const uint8_t *halves, Type type, int count, float *floats) {
    for (int at = 0; at < count; at += 8) {
        __m128i eight = _mm_loadu_si128((const __m128i *)(halves + 2 * at));
        _mm256_storeu_ps(floats + at, type == HF ? _mm256_cvtph_ps(eight)
                                                 : (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(eight), 16));
    }
}

// An element of the result is unknown if any of its row, its column or its addend is.
static void find_unknown(const Thread *thread, const Instruction *in, uint32_t *restrict result) {
    int columns = in->lanes;
    const uint32_t *addend = (const uint32_t *)(thread->unknown + in->sources[0].offset);
    const uint32_t *right = (const uint32_t *)(thread->unknown + in->sources[1].offset);
    const uint32_t *left = (const uint32_t *)(thread->unknown + in->sources[2].offset);
    uint32_t of_column[MOST_COLUMNS] = {0}, has_addend = in->sources[0].kind ? -1 : 0;
    for (int pair = 0; pair < DEPTH / 2; pair++)
        for (int n = 0; n < columns; n++) of_column[n] |= right[pair * columns + n];
    for (int m = 0; m < in->rows; m++) {
        uint32_t of_row = 0;
        for (int pair = 0; pair < DEPTH / 2; pair++) of_row |= left[m * DEPTH / 2 + pair];
        for (int n = 0; n < columns; n++)
            result[m * columns + n] = of_row | of_column[n] | (addend[m * columns + n] & has_addend) ? -1 : 0;
    }
}

void multiply_matrices(Thread *thread, const Instruction *in) {
    int rows = in->rows, columns = in->lanes, nbytes = rows * columns * sizeof(float);
    float left[MOST_ROWS][DEPTH], paired[DEPTH * MOST_COLUMNS], right[DEPTH][MOST_COLUMNS];
    float sums[MOST_ROWS * MOST_COLUMNS] = {0};
    widen(thread->registers + in->sources[2].offset, in->sources[2].type, rows * DEPTH, left[0]);
    widen(thread->registers + in->sources[1].offset, in->sources[1].type, DEPTH * columns, paired);
    for (int k = 0; k < DEPTH; k += 2)
        for (int n = 0; n < columns; n++) {
            right[k][n] = paired[k * columns + 2 * n];
            right[k + 1][n] = paired[k * columns + 2 * n + 1];
        }
    if (in->sources[0].kind) memcpy(sums, thread->registers + in->sources[0].offset, nbytes);

    for (int k = 0; k < DEPTH; k++)
        for (int m = 0; m < rows; m++)
            for (int n = 0; n < columns; n += 8) {
                float *eight = sums + m * columns + n;
                __m256 products = _mm256_set1_ps(left[m][k]) * _mm256_loadu_ps(right[k] + n);
                _mm256_storeu_ps(eight, _mm256_loadu_ps(eight) + products);
            }

    uint32_t unknown[MOST_ROWS * MOST_COLUMNS];
    find_unknown(thread, in, unknown);
    memcpy(thread->registers + in->destination.offset, sums, nbytes);
    memcpy(thread->unknown + in->destination.offset, unknown, nbytes);
}
