/* A warp's 16 rows of a tile of hopper_product.cu, from the sums to the stored result. */
#pragma once

#include "kernels/cuda/device/hopper.cuh"

constexpr int HALF = WIDTH / 2, HALF_SUMS = HALF / 2, OUT_COLS = GLU ? HALF : WIDTH;
constexpr int BOX_ROW_BYTES = 2 * PRODUCT_BOX_COLS, BOX_BYTES = PRODUCT_BOX_ROWS * BOX_ROW_BYTES;

/* The scales and biases of two adjacent columns. */
struct __align__(16) column_pair
{
    float scale[2], bias[2];
};

/* One special-function instruction where activate() has two. Its error, 2^-11 of x / 2 at most,
 * is less than bf16's rounding of x. */
DEVICE float activate_quickly(float x)
{
    float half = 0.5f * x;
    float turn = ACT == ACT_GELU_TANH ? x * (0.7978845608f + 0.0356774081f * x * x) : half;

    if (ACT != ACT_SILU && ACT != ACT_GELU_TANH)
        return activate(x, ACT);
    asm("tanh.approx.f32 %0, %0;" : "+f"(turn));
    return fmaf(half, turn, half);
}

struct strip {
    static constexpr int PIECES = ROPE ? HALF / 16 : FP8;
    const product_args &args;
    int row, col;
    float sums[WIDTH / 2];
    float row_scales[2];
    float turns[HALF_SUMS]; /* cosines and sines, laid out as a head's sums */

    METHOD void fetch(int piece)
    {
        UNROLL
        for (int h = 0; h < 2; h++) {
            int own = min(row + 8 * h + lane_index() / 4, args.rows - 1);
            const float *table = (const float *)args.table.address + own * args.table.stride;

            if (FP8 && piece == 0)
                row_scales[h] = __ldg((const float *)args.x_scale + own);
            UNROLL
            for (int b = 2 * piece; ROPE && b < 2 * piece + 2; b++) {
                float2 turn = __ldcg((const float2 *)table + 4 * b + lane_index() % 4);
                turns[4 * b + 2 * h] = turn.x;
                turns[4 * b + 2 * h + 1] = turn.y;
            }
        }
    }

    METHOD void scale_and_bias(const column_pair *columns)
    {
        UNROLL
        for (int i = 0; i < WIDTH / 2; i++) {
            column_pair pair = columns[i / 4 * 4 + lane_index() % 4];

            sums[i] =
                FP8 ? fmaf(sums[i] * row_scales[i / 2 % 2], pair.scale[i % 2], pair.bias[i % 2])
                    : sums[i] + pair.bias[i % 2];
        }
    }

    METHOD void normalise(float *head, const float2 *gains) const
    {
        float factors[2] = {};

        UNROLL
        for (int i = 0; i < HALF_SUMS; i++)
            factors[i / 2 % 2] += head[i] * head[i];
        UNROLL
        for (int h = 0; h < 2; h++)
            factors[h] = rsqrtf(lanes_sum(factors[h], 4) * (1.0f / HALF) + args.eps);
        UNROLL
        for (int i = 0; i < HALF_SUMS; i++) {
            float2 gain = __ldg(gains + i / 4 * 4 + lane_index() % 4);
            head[i] *= factors[i / 2 % 2] * (i % 2 ? gain.y : gain.x);
        }
    }

    /* Each half of the tile is a head. */
    METHOD void rope(int half)
    {
        int index = col / HALF + half;
        u64 gains = index < args.query_heads ? args.q_gain : args.k_gain;
        float *head = sums + half * HALF_SUMS;

        if (index >= args.turned_heads)
            return;
        if (gains)
            normalise(head, (const float2 *)gains);
        UNROLL
        for (int i = 0; i < HALF_SUMS; i += 2) {
            float x = head[i], y = head[i + 1];

            head[i] = x * turns[i] - y * turns[i + 1];
            head[i + 1] = y * turns[i] + x * turns[i + 1];
        }
    }

    METHOD float result(int i) const
    {
        return GLU ? activate_quickly(sums[i]) * sums[HALF_SUMS + i] : activate_quickly(sums[i]);
    }

    /* Through the warp's two boxes, in turn. The last box moves left to end with the tile, and
     * writes some columns a second time. */
    METHOD void store(const tensor_map &out, u32 boxes, u32 &stored) const
    {
        UNROLL
        for (int next = 0; next < OUT_COLS; next += PRODUCT_BOX_COLS) {
            int first = min(next, OUT_COLS - PRODUCT_BOX_COLS);
            u32 box = boxes + stored++ % 2 * BOX_BYTES, rounded[PRODUCT_BOX_COLS / 16][4];

            UNROLL
            for (int i = 0; i < PRODUCT_BOX_COLS / 4; i++)
                rounded[i / 4][i % 4] =
                    bf16_pair(result(first / 2 + 2 * i), result(first / 2 + 2 * i + 1));
            warp_wait_for_stores<1>();
            UNROLL
            for (int i = 0; i < PRODUCT_BOX_COLS / 16; i++) {
                int chunk = (2 * i + left_chunk()) ^ left_row() % 8;
                store_matrices(box + left_row() * BOX_ROW_BYTES + 16 * chunk, rounded[i]);
            }
            warp_store_box(box, out, col + first, row);
        }
    }
};
