/* OP_QK_ROPE. blockIdx.x is the row. */
#include "kernels/cuda/device/rows.cuh"
#include "kernels/cuda/device/rows.h"

/* For aligned bf16 heads with neighbouring pairs. blockDim.x lanes share a head, and each thread
 * turns the same eight columns of several heads, so that it reads the table once. */
KERNEL void __launch_bounds__(ROPE_THREADS) rope_wide(const __grid_constant__ rope_arguments a)
{
    constexpr int ITEMS = ROPE_HEADS_A_THREAD;
    int col = threadIdx.x * 8, first = blockIdx.y * ITEMS * blockDim.y + threadIdx.y;
    int count[ITEMS];
    run x[ITEMS];

    EACH_ITEM
    {
        int head = first + item * blockDim.y;
        count[item] = head < a.heads ? a.size - col : 0;
        x[item] = load_run<DT_BF16, true>(a.qkv, blockIdx.x, head * a.size + col, count[item]);
    }
    run turn = load_run<DT_F32, true>(a.table, blockIdx.x, col, a.size - col);
    EACH_ITEM
    {
        int head = first + item * blockDim.y;
        u64 gains = head < a.query_heads ? a.q_gain : a.k_gain;
        float *v = x[item].v, squares = 0;
        EACH_VALUE squares += v[i] * v[i];
        float factor = rsqrtf(row_reduce<false>(squares) / a.size + a.eps);
        if (gains) {
            run gain = load_vector<true>(gains, col, count[item]);
            EACH_VALUE v[i] *= factor * gain.v[i];
        }
        run out;
        EACH_VALUE out.v[i] =
            v[i] * turn.v[i & ~1] + (i & 1 ? v[i ^ 1] : -v[i ^ 1]) * turn.v[i | 1];
        store_run<DT_BF16, true>(a.qkv, blockIdx.x, head * a.size + col, count[item], out);
    }
}

/* For anything else: a warp a head. */
KERNEL void __launch_bounds__(ROPE_THREADS) rope_any(const __grid_constant__ rope_arguments a)
{
    int row = blockIdx.x, head = blockIdx.y * blockDim.y + threadIdx.y, first = head * a.size;
    const float *gain = (const float *)(head < a.query_heads ? a.q_gain : a.k_gain);
    float squares = 0;

    if (head >= a.heads)
        return;
    for (int col = threadIdx.x; gain && col < a.size; col += 32) {
        float value = load_one(a.qkv, row, first + col);
        squares += value * value;
    }
    float factor = rsqrtf(lanes_sum(squares) / a.size + a.eps);
    __syncwarp();
    for (int pair = threadIdx.x; pair < a.size / 2; pair += 32) {
        int left = a.halves ? pair : 2 * pair, right = left + (a.halves ? a.size / 2 : 1);
        float x = load_one(a.qkv, row, first + left) * (gain ? factor * gain[left] : 1);
        float y = load_one(a.qkv, row, first + right) * (gain ? factor * gain[right] : 1);
        float cosine = load_one(a.table, row, 2 * pair),
              sine = load_one(a.table, row, 2 * pair + 1);
        store_one(a.qkv, row, first + left, x * cosine - y * sine);
        store_one(a.qkv, row, first + right, y * cosine + x * sine);
    }
}
