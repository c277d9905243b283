/* Adapters' products, in tiles small enough for the stack. */
#include "base/size.h"
#include "base/stored.h"
#include "base/vectorize.h"

enum { TILE_COLS = 256, TILE_RANK = 32 };

/* sum = the rows of `right` weighted by `left`. Whole tile rows, so that the loop vectorises. */
VECTOR_CLONES static void weigh_rows(const float *restrict left, const float *restrict right,
                                     int64_t rank, float *restrict sum)
{
    for (int c = 0; c < TILE_COLS; c++)
        sum[c] = 0;
    for (int64_t k = 0; k < rank; k++)
        for (int c = 0; c < TILE_COLS; c++)
            sum[c] += left[k] * right[k * TILE_COLS + c];
}

static void add_scaled(float *restrict values, const float *restrict term, float scale,
                       int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        values[i] += scale * term[i];
}

static void apply_low_rank(const struct patch *patch, int64_t first, int64_t count, float *values)
{
    int64_t cols = patch->right.cols;
    float right[TILE_RANK * TILE_COLS] = { 0 }, left[TILE_RANK], sum[TILE_COLS];

    for (int64_t col = 0; col < cols; col += TILE_COLS) {
        int64_t width = MIN(TILE_COLS, cols - col);

        for (int64_t k = 0; k < patch->right.rows; k += TILE_RANK) {
            int64_t rank = MIN(TILE_RANK, patch->right.rows - k);

            for (int64_t i = 0; i < rank; i++)
                stored_expand_span(&patch->right, k + i, col, width, right + i * TILE_COLS);
            for (int64_t row = 0; row < count; row++) {
                stored_expand_span(&patch->left, first + row, k, rank, left);
                weigh_rows(left, right, rank, sum);
                add_scaled(values + row * cols + col, sum, patch->scale, width);
            }
        }
    }
}

static void apply_kronecker_row(const struct patch *patch, int64_t row, float *values)
{
    const struct stored *inner = &patch->right;
    float right[TILE_COLS], left;

    for (int64_t col = 0; col < inner->cols; col += TILE_COLS) {
        int64_t width = MIN(TILE_COLS, inner->cols - col);

        stored_expand_span(inner, row % inner->rows, col, width, right);
        for (int64_t outer = 0; outer < patch->left.cols; outer++) {
            stored_expand_span(&patch->left, row / inner->rows, outer, 1, &left);
            add_scaled(values + outer * inner->cols + col, right, patch->scale * left, width);
        }
    }
}

void patch_apply(const struct patch *patch, int64_t first, int64_t count, float *values)
{
    first += patch->first_row;
    if (patch->product == PATCH_LOW_RANK) {
        apply_low_rank(patch, first, count, values);
        return;
    }
    for (int64_t row = 0; row < count; row++)
        apply_kronecker_row(patch, first + row,
                            values + row * patch->left.cols * patch->right.cols);
}
