/* From stored weights of dtype SOURCE to what products take. OUT is f32 or bf16. ALIGNED says that
 * rows are a multiple of eight values long. */
// variant: SOURCE=2 OUT=2 ALIGNED=1
// variant: SOURCE=21 OUT=2 ALIGNED=1
#include "base/codec.h"
#include "kernels/cuda/device/expand.h"
#include "kernels/cuda/device/rows.cuh"

DEVICE const u8 *plane_row(const packed &from, int plane, i64 row)
{
    const u8 *at = (const u8 *)from.plane[plane] + row * from.row_bytes[plane];

    __builtin_assume(__isGlobal(at));
    return at;
}

/* Zeros outside the matrix. */
DEVICE run decode(const packed &from, int row, int col)
{
    int count = row < from.rows ? from.cols - col : 0;
    run r = {};

    if constexpr (SOURCE == DT_BF16 || SOURCE == DT_F32) {
        r = load_run<SOURCE, ALIGNED>(tensor{ from.plane[0], from.cols }, row, col, count);
        EACH_VALUE r.v[i] *= from.scale;
    } else if (count > 0) {
        codec_row source = { plane_row(from, 0, row),
                             from.plane[1] ? plane_row(from, 1, row) : nullptr,
                             plane_row(from, 2, row), (const u8 *)from.plane[3], from.scale };
        if constexpr (ALIGNED) {
            codec_decode((dtype)SOURCE, &source, col, CODEC_RUN, r.v);
        } else {
            EACH_VALUE if (i < count)
            {
                codec_decode((dtype)SOURCE, &source, col + i, 1, &r.v[i]);
            }
        }
    }
    return r;
}

KERNEL void __launch_bounds__(EXPAND_THREADS) expand(const __grid_constant__ expand_arguments a)
{
    constexpr int ITEMS = EXPAND_ROWS;
    int row = (blockIdx.y * blockDim.y + threadIdx.y) * ITEMS;
    int col = (blockIdx.x * blockDim.x + threadIdx.x) * 8;
    run x[ITEMS];

    EACH_ITEM x[item] = decode(a.from, row + item, col);
    EACH_ITEM if (row + item < a.from.rows)
    {
        store_run<OUT, ALIGNED>(a.out, row + item, col, a.from.cols - col, x[item]);
    }
}

/* ---- Patches. A block has a tile, and a thread eight rows of eight columns of it. ---- */

constexpr int RANK_STEP = 16;

DEVICE float factor_at(const tensor &factor, i64 row, i64 col)
{
    if (factor.dtype == DT_F16)
        return codec_half(((const u16 *)factor.address)[row * factor.stride + col]);
    return load_one(factor, row, col);
}

DEVICE void add_low_rank(const expand_arguments &a, const factors &patch, run (&sums)[8])
{
    __shared__ __align__(16) float left[RANK_STEP][MERGE_ROWS + 4], right[RANK_STEP][MERGE_COLS];
    int thread = threadIdx.y * 32 + threadIdx.x, rank = patch.right_rows;
    int row0 = blockIdx.y * MERGE_ROWS, col = blockIdx.x * MERGE_COLS + thread;
    /* The first and the last four of each run lie apart, so that a warp's reads meet no bank twice.
     */
    int place = thread / 8 * 4 + thread % 4 + (thread & 4 ? MERGE_COLS / 2 : 0);

    for (int k0 = 0; k0 < rank; k0 += RANK_STEP) {
        __syncthreads();
        UNROLL for (int at = 0; at < RANK_STEP * MERGE_ROWS; at += EXPAND_THREADS)
        {
            int k = k0 + thread % RANK_STEP, row = (at + thread) / RANK_STEP;
            bool inside = k < rank && row0 + row < a.from.rows;
            left[k - k0][row] =
                inside ? patch.scale *
                             factor_at(patch.left, patch.first_row + a.first_row + row0 + row, k)
                       : 0;
        }
#pragma unroll 8
        for (int k = 0; k < RANK_STEP; k++)
            right[k][place] =
                k0 + k < rank && col < a.from.cols ? factor_at(patch.right, k0 + k, col) : 0;
        __syncthreads();
#pragma unroll 4
        for (int k = 0; k < RANK_STEP; k++) {
            float4 l0 = ((float4 *)left[k])[2 * threadIdx.y],
                   l1 = ((float4 *)left[k])[2 * threadIdx.y + 1];
            float4 r0 = ((float4 *)right[k])[threadIdx.x],
                   r1 = ((float4 *)right[k])[32 + threadIdx.x];
            run l = { l0.x, l0.y, l0.z, l0.w, l1.x, l1.y, l1.z, l1.w };
            run r = { r0.x, r0.y, r0.z, r0.w, r1.x, r1.y, r1.z, r1.w };
            UNROLL for (int line = 0; line < 8; line++) EACH_VALUE sums[line].v[i] +=
                l.v[line] * r.v[i];
        }
    }
}

__device__ __noinline__ static float kronecker_at(const factors &patch, u32 row, u32 col)
{
    return patch.scale * factor_at(patch.left, row / patch.right_rows, col / patch.right_cols) *
           factor_at(patch.right, row % patch.right_rows, col % patch.right_cols);
}

KERNEL void __launch_bounds__(EXPAND_THREADS, 2) merge(const __grid_constant__ expand_arguments a)
{
    constexpr int ITEMS = 8;
    int row = blockIdx.y * MERGE_ROWS + threadIdx.y * ITEMS;
    int col = blockIdx.x * MERGE_COLS + threadIdx.x * 8;
    run sums[ITEMS];

    EACH_ITEM sums[item] = decode(a.from, row + item, col);
    for (int index = 0; index < a.patch_count; index++) {
        const factors &patch = ((const factors *)a.patches)[index];
        if (!patch.kronecker) {
            add_low_rank(a, factors(patch), sums);
            continue;
        }
        EACH_ITEM EACH_VALUE if (row + item < a.from.rows && col + i < a.from.cols)
        {
            sums[item].v[i] +=
                kronecker_at(patch, patch.first_row + a.first_row + row + item, col + i);
        }
    }
    EACH_ITEM if (row + item < a.from.rows)
    {
        store_run<OUT, ALIGNED>(a.out, row + item, col, a.from.cols - col, sums[item]);
    }
}

/* ---- To fp8 with a scale a row. A block a row. ---- */

/* Values that were fp8 before a patch would round straight back, and lose it. So they are rounded
 * up or down by a hash of their place, with the odds that keep the mean. */
DEVICE float dither(float value, u32 row, u32 col)
{
    u32 hash = row * 0x9e3779b1u + col;

    hash = (hash ^ hash >> 16) * 0x7feb352du;
    hash = (hash ^ hash >> 15) * 0x846ca68bu;
    return isfinite(value) ? __uint_as_float((__float_as_uint(value) + (hash >> 12)) & 0xfff00000u)
                           : value;
}

KERNEL void __launch_bounds__(EXPAND_THREADS) quantise(const __grid_constant__ expand_arguments a)
{
    int row = blockIdx.x;
    float largest = 0;

    for (int col = threadIdx.x * 8; col < a.from.cols; col += blockDim.x * 8) {
        run x = decode(a.from, row, col);
        EACH_VALUE largest = fmaxf(largest, fabsf(x.v[i]));
    }
    largest = row_reduce<true>(largest);

    /* An earlier scale times a power of two leaves unchanged values exact. */
    float scale = largest / FP8_MAX, earlier = 0;
    if (a.grid.dtype == DT_F8_E4M3)
        earlier = fabsf(a.grid.scale * (a.grid.plane[1] ? *(float *)plane_row(a.grid, 1, row) : 1));
    if (earlier > 1e-30f && isfinite(largest)) {
        while (earlier * 1.00001f < scale)
            earlier *= 2;
        scale = earlier;
    }
    float multiplier = scale > 1e-33f ? 1 / scale : 0;
    if (threadIdx.x == 0)
        ((float *)a.out_scales)[row] = scale;
    for (int col = threadIdx.x * 8; col < a.from.cols; col += blockDim.x * 8) {
        run x = decode(a.from, row, col);
        EACH_VALUE x.v[i] *= multiplier;
        if (earlier && a.patch_count)
            EACH_VALUE x.v[i] = dither(x.v[i], a.first_row + row, col + i);
        store_run<DT_F8_E4M3, ALIGNED>(a.out, row, col, a.from.cols - col, x);
    }
}
