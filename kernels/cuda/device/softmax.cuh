/* The running softmax of flash attention, over a warp's 16 rows of scores. */
#pragma once

#include "kernels/cuda/device/mma.cuh"

constexpr float LOG2_E = 1.4426950409f;

DEVICE float minus_infinity()
{
    return __uint_as_float(0xff800000);
}

DEVICE float power_of_two(float x)
{
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Keep only the first `upper` columns of a lane's upper row, and `lower` of its lower one. */
template <int COUNT> DEVICE void mask_scores(float (&scores)[COUNT], int upper, int lower)
{
    int first = lane_index() % 4 * 2;

    UNROLL
    for (int i = 0; i < COUNT; i++)
        if (i / 4 * 8 + i % 2 >= (i & 2 ? lower : upper) - first)
            scores[i] = minus_infinity();
}

/* For a lane's two rows. Each row must see a key in the first tile. */
struct running_softmax {
    float most[2] = { minus_infinity(), minus_infinity() };
    float total[2] = {}; /* of this lane's columns */
    float decay[2];      /* of what came before the last tile */

    /* Turn scores into weights, 2^(scale * (score - most)). */
    template <int COUNT> METHOD void weigh(float (&scores)[COUNT], float scale)
    {
        float before[2] = { most[0], most[1] }, offset[2];

        UNROLL
        for (int i = 0; i < COUNT; i++)
            most[i / 2 % 2] = fmaxf(most[i / 2 % 2], scores[i]);
        UNROLL
        for (int h = 0; h < 2; h++) {
            most[h] = lanes_max(most[h], 4);
            decay[h] = power_of_two((before[h] - most[h]) * scale);
            total[h] *= decay[h];
            offset[h] = -most[h] * scale;
        }
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            scores[i] = power_of_two(fmaf(scores[i], scale, offset[i / 2 % 2]));
            total[i / 2 % 2] += scores[i];
        }
    }

    template <int COUNT> METHOD void rescale(float (&sums)[COUNT]) const
    {
        UNROLL
        for (int i = 0; i < COUNT; i++)
            sums[i] *= decay[i / 2 % 2];
    }

    /* Write the warp's rows, from `row` on, to `cols` columns of the result from `col` on. */
    template <int COUNT>
    METHOD void store(const float (&sums)[COUNT], const attention_args &args, int row, int col,
                      int cols) const
    {
        UNROLL
        for (int h = 0; h < 2; h++) {
            float inverse = __fdividef(1, lanes_sum(total[h], 4));
            i64 own = row + lane_index() / 4 + 8 * h;
            u32 *to = (u32 *)((u16 *)args.out.address + own * args.out.stride + col);

            UNROLL
            for (int b = 0; b < COUNT / 4; b++)
                if (own < args.length && 8 * b < cols)
                    to[4 * b + lane_index() % 4] =
                        bf16_pair(sums[4 * b + 2 * h] * inverse, sums[4 * b + 2 * h + 1] * inverse);
        }
    }
};

/* Where a query head's operands start in a row of qkv. */
struct head_columns {
    int q, k, v;

    METHOD head_columns(const attention_args &args, int head)
    {
        q = head * args.size;
        k = (args.query_heads + head / (args.query_heads / args.kv_heads)) * args.size;
        v = k + args.kv_heads * args.size;
    }
};
