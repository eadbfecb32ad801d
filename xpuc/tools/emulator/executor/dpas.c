// The matrix unit: destination = sources[0] + sources[2] x sources[1], summed in float32 or int32.
//
// The left operand is row-major. In the right one a column has a word of each register, which holds as many steps
// along the depth as fit. The result has a register for each row.

#include <immintrin.h>

#include "thread.h"

enum { HALF_DEPTH = 16, MOST_DEPTH = 64, MOST_ROWS = 8, MOST_COLUMNS = 16, MOST_ROW_BYTES = 32 };

typedef struct {
    uint8_t data[MOST_ROWS * MOST_ROW_BYTES], unknown[MOST_ROWS * MOST_ROW_BYTES];
} Left;

// Eight stages each take a word of the wider operand, but no more than eight elements.
static int depth_of(const Instruction *in) {
    int bits = in->left_bits > in->right_bits ? in->left_bits : in->right_bits;
    return bits > 4 ? 256 / bits : MOST_DEPTH;
}

static int row_bytes_of(const Instruction *in) { return depth_of(in) * in->left_bits / 8; }

static void widen(const uint8_t *halves, Type type, int count, float *floats) {
    for (int at = 0; at < count; at += 8) {
        __m128i eight = _mm_loadu_si128((const __m128i *)(halves + 2 * at));
        _mm256_storeu_ps(floats + at, type == HF ? _mm256_cvtph_ps(eight)
                                                 : (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(eight), 16));
    }
}

static void multiply_halves(const Instruction *in, const uint8_t *left_data, const uint8_t *right_data, float *sums) {
    int rows = in->rows, columns = in->lanes;
    float left[MOST_ROWS][HALF_DEPTH], paired[HALF_DEPTH * MOST_COLUMNS], right[HALF_DEPTH][MOST_COLUMNS];
    widen(left_data, in->sources[2].type, rows * HALF_DEPTH, left[0]);
    widen(right_data, in->sources[1].type, HALF_DEPTH * columns, paired);
    for (int k = 0; k < HALF_DEPTH; k += 2)
        for (int n = 0; n < columns; n++) {
            right[k][n] = paired[k * columns + 2 * n];
            right[k + 1][n] = paired[k * columns + 2 * n + 1];
        }
    for (int k = 0; k < HALF_DEPTH; k++)
        for (int m = 0; m < rows; m++)
            for (int n = 0; n < columns; n += 8) {
                float *eight = sums + m * columns + n;
                __m256 products = _mm256_set1_ps(left[m][k]) * _mm256_loadu_ps(right[k] + n);
                _mm256_storeu_ps(eight, _mm256_loadu_ps(eight) + products);
            }
}

static int32_t field(uint32_t word, int first, int bits, Type type) {
    uint32_t top = word << (32 - first - bits);
    return type == B ? (int32_t)top >> (32 - bits) : (int32_t)(top >> (32 - bits));
}

static void multiply_integers(const Instruction *in, const uint32_t *left, const uint32_t *right, int32_t *restrict sums) {
    int columns = in->lanes, depth = depth_of(in);
    for (int k = 0; k < depth; k++) {
        int32_t step[MOST_COLUMNS];
        int at = k * in->right_bits;
        for (int n = 0; n < columns; n++)
            step[n] = field(right[at / 32 * columns + n], at % 32, in->right_bits, in->sources[1].type);
        for (int m = 0; m < in->rows; m++) {
            at = (m * depth + k) * in->left_bits;
            int32_t factor = field(left[at / 32], at % 32, in->left_bits, in->sources[2].type);
            for (int n = 0; n < columns; n++) sums[m * columns + n] += factor * step[n];
        }
    }
}

// An element of the result is unknown if any of its row, its column or its addend is.
static void find_unknown(const Thread *thread, const Instruction *in, const uint32_t *left, uint32_t *restrict result) {
    int columns = in->lanes, row_words = row_bytes_of(in) / 4, column_words = depth_of(in) * in->right_bits / 32;
    const uint32_t *addend = (const uint32_t *)(thread->unknown + in->sources[0].offset);
    const uint32_t *right = (const uint32_t *)(thread->unknown + in->sources[1].offset);
    uint32_t of_column[MOST_COLUMNS] = {0}, has_addend = in->sources[0].kind ? -1 : 0;
    for (int word = 0; word < column_words; word++)
        for (int n = 0; n < columns; n++) of_column[n] |= right[word * columns + n];
    for (int m = 0; m < in->rows; m++) {
        uint32_t of_row = 0;
        for (int word = 0; word < row_words; word++) of_row |= left[m * row_words + word];
        for (int n = 0; n < columns; n++)
            result[m * columns + n] = of_row | of_column[n] | (addend[m * columns + n] & has_addend) ? -1 : 0;
    }
}

static void multiply(Thread *thread, const Instruction *in, const uint8_t *left, const uint8_t *left_unknown) {
    int nbytes = in->rows * in->lanes * 4;
    const uint8_t *right = thread->registers + in->sources[1].offset;
    uint32_t sums[MOST_ROWS * MOST_COLUMNS] = {0}, unknown[MOST_ROWS * MOST_COLUMNS];
    if (in->sources[0].kind) memcpy(sums, thread->registers + in->sources[0].offset, nbytes);
    if (in->destination.type == F) multiply_halves(in, left, right, (float *)sums);
    else multiply_integers(in, (const uint32_t *)left, (const uint32_t *)right, (int32_t *)sums);
    find_unknown(thread, in, (const uint32_t *)left_unknown, unknown);
    memcpy(thread->registers + in->destination.offset, sums, nbytes);
    memcpy(thread->unknown + in->destination.offset, unknown, nbytes);
}

void multiply_matrices(Thread *thread, const Instruction *in) {
    multiply(thread, in, thread->registers + in->sources[2].offset, thread->unknown + in->sources[2].offset);
}

// The first thread gives the first half of the left operand's registers, rounded up, and the second the rest.
void multiply_in_pair(Thread *pair, const Instruction *in) {
    int size = pair->group->launch->register_bytes, registers = (in->rows * row_bytes_of(in) + size - 1) / size;
    int half = (registers + 1) / 2 * size;
    Left left;
    for (int i = 0; i < 2; i++) {
        memcpy(left.data + i * half, pair[i].registers + in->sources[2].offset, half);
        memcpy(left.unknown + i * half, pair[i].unknown + in->sources[2].offset, half);
    }
    for (int i = 0; i < 2; i++) multiply(&pair[i], in, left.data, left.unknown);
}
