/* Products on Intel's tile unit. Registers 0 to 3 hold 32 x 32 sums, 4 and 5 the left operand,
 * 6 and 7 the right one. */
#include "kernels/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

enum { TILE_ROWS = 32, HALF = 16 };

static void configure_tiles(void)
{
    static const struct {
        _Alignas(64) uint8_t palette;
        uint8_t reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } layout = { .palette = 1,
                 .row_bytes = { 64, 64, 64, 64, 64, 64, 64, 64 },
                 .rows = { 16, 16, 16, 16, 16, 16, 16, 16 } };
    /* Nothing else in a worker uses the tiles, so a thread's layout lasts. */
    static _Thread_local bool configured;
    if (!configured)
        __asm__ volatile("ldtilecfg %0" : : "m"(layout));
    configured = true;
}

static void multiply_tile(const struct product *p, int row, int col, const char *ahead)
{
    const char *left = p->left + (int64_t)row * STEP_BYTES;
    const char *right = p->right + col / PANEL_COLS * p->panel_bytes;
    /* The tiles of one row share the work of prefetching the next row's left operand. */
    const int64_t next_bytes = (TILE_ROWS + col / TILE_COLS * 4 % TILE_ROWS) * STEP_BYTES;
    const int64_t sum_bytes = p->sum_stride * sizeof(float);
    float *upper = p->sums + row * p->sum_stride + col, *lower = upper + HALF * p->sum_stride;

    if (p->accumulate) {
        _tile_loadd(0, upper, sum_bytes);
        _tile_loadd(1, upper + HALF, sum_bytes);
        _tile_loadd(2, lower, sum_bytes);
        _tile_loadd(3, lower + HALF, sum_bytes);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    for (int plane = 0; plane < p->planes; plane++, left += p->plane_bytes) {
        for (int tap = 0; tap < p->tap_count; tap++, right += PANEL_STEP_BYTES) {
            const char *shifted = left + p->taps[tap];
            /* The right operand only passes through L1, and should not evict the left one. */
            _tile_loadd(4, shifted, STEP_BYTES);
            _tile_stream_loadd(6, right, STEP_BYTES);
            _tile_dpbf16ps(0, 4, 6);
            _tile_stream_loadd(7, right + p->panel_bytes, STEP_BYTES);
            _tile_dpbf16ps(1, 4, 7);
            _tile_loadd(5, shifted + HALF * STEP_BYTES, STEP_BYTES);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
            if (ahead) {
                __builtin_prefetch(ahead, 0, 2);
                ahead += STEP_BYTES;
            }
        }
        if (row + TILE_ROWS < p->rows && col < TILE_ROWS / 4 * TILE_COLS) {
#pragma GCC unroll 4
            for (int line = 0; line < 4; line++)
                __builtin_prefetch(left + next_bytes + line * STEP_BYTES, 0, 2);
        }
    }
    _tile_stored(0, upper, sum_bytes);
    _tile_stored(1, upper + HALF, sum_bytes);
    _tile_stored(2, lower, sum_bytes);
    _tile_stored(3, lower + HALF, sum_bytes);
}

static void multiply(const struct product *product)
{
    const struct product p = *product;
    configure_tiles();
    __asm__ volatile("" : : : "memory"); /* GCC's tile loads do not tell it that they read */
    int tile = 0;
    for (int row = 0; row < p.rows; row += TILE_ROWS)
        for (int col = 0; col < p.cols; col += TILE_COLS, tile++)
            multiply_tile(&p, row, col, tile < p.ahead_count ? p.ahead[tile] : NULL);
}

const struct cpu_kernels cpu_amx = {
    .name = "AMX",
    .operand = DT_BF16,
    .rows = &cpu_avx512_bf16_rows,
    .multiply = multiply,
    .tile_rows = TILE_ROWS,
    .block_steps = 16,
    .block_rows = 576,
    .block_cols = 256,
};
#endif
