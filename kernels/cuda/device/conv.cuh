/* What the tensor-core convolutions share: the weights' order, and the way out of the registers.
 *
 * WIDTH is the output channels of a tile: 32, 64, 96 or 128. VECTORS says that `out` and `add` are
 * bf16 in aligned runs of 8 channels, and ADD that there is an `add`. Every pixel's sum runs over
 * slices, then taps in x, then taps in y, so it depends neither on the pixel's place nor on the
 * image's size. */
#pragma once

#include "kernels/cuda/device/mma.cuh"

constexpr int WEIGHT_TILE_BYTES = WIDTH * CONV_ROW_BYTES;

/* One phase and one block of output channels. Parts are numbered as their weights lie. */
struct conv_part {
    int dy, dx, channel;
    int first_y, first_x;
    u64 weights;

    DEVICE int count(const conv_args &args)
    {
        return args.phases * tiles_of(args.channels_out, WIDTH);
    }

    METHOD conv_part(const conv_args &args, int part)
    {
        int blocks = tiles_of(args.channels_out, WIDTH), phase = part / blocks;
        int tiles = tiles_of(args.channels_in, CONV_SLICE) * args.side * args.side;

        dy = phase / 2;
        dx = phase % 2;
        channel = part % blocks * WIDTH;
        first_y = args.first + (args.side == 2 ? dy : 0);
        first_x = args.first + (args.side == 2 ? dx : 0);
        weights = args.weights + (i64)part * tiles * WEIGHT_TILE_BYTES;
    }

    /* The row of `out` for a place, or -1 outside the grid. */
    METHOD int pixel(const conv_args &args, int y, int x) const
    {
        if (y >= args.grid_height || x >= args.grid_width)
            return -1;
        if (args.phases == 1)
            return y * args.grid_width + x;
        return (2 * y + dy) * 2 * args.grid_width + 2 * x + dx;
    }
};

/* A warp has two strips of 16 pixels, so a lane has four: pixel 2s + h is half h of strip s. Of
 * each it has 8 channels in every run of 32. */
struct conv_results {
    static constexpr int RUNS = WIDTH / 32;
    int pixels[4];
    int channel;            /* the lane's first */
    uint4 vectors[RUNS][4]; /* of `add`, until take() makes them those of `out` */

    METHOD bool inside(const conv_args &args, int run, int p) const
    {
        return pixels[p] >= 0 && channel + 32 * run < args.channels_out;
    }

    METHOD uint4 *vector(tensor image, int run, int p) const
    {
        return (uint4 *)((u16 *)image.address + pixels[p] * image.stride + channel) + 4 * run;
    }

    /* The four lanes that share a pixel bring its addends to the cache. */
    METHOD void prefetch_addends(const conv_args &args, int p) const
    {
        int run = lane_index() % 4;

        if (VECTORS && ADD && run < RUNS && inside(args, run, p))
            asm volatile("prefetch.global.L2 [%0];" ::"l"(vector(args.add, run, p)));
    }

    /* For each pixel, before take(). */
    METHOD void fetch_addends(const conv_args &args, int p)
    {
        UNROLL
        for (int run = 0; run < RUNS; run++)
            if (VECTORS && ADD && inside(args, run, p))
                vectors[run][p] = __ldcg(vector(args.add, run, p));
    }

    /* For each pixel, after take(). */
    METHOD void store(const conv_args &args, int p) const
    {
        UNROLL
        for (int run = 0; run < RUNS; run++)
            if (VECTORS && inside(args, run, p))
                *vector(args.out, run, p) = vectors[run][p];
    }

    DEVICE u32 round_pair(const float *values, u32 addends)
    {
        return ADD ? bf16_pair(values[0] + bf16_low(addends), values[1] + bf16_high(addends))
                   : bf16_pair(values[0], values[1]);
    }

    DEVICE void round_vector(uint4 &own, const float (&values)[8])
    {
        own = { round_pair(values, own.x), round_pair(values + 2, own.y),
                round_pair(values + 4, own.z), round_pair(values + 6, own.w) };
    }

    METHOD void store_each(const conv_args &args, int run, int p, float (&values)[8])
    {
        UNROLL
        for (int i = 0; i < 8; i++) {
            int col = channel + 32 * run + i;

            if (pixels[p] < 0 || col >= args.channels_out)
                break;
            if (ADD)
                values[i] += load_one(args.add, pixels[p], col);
            store_one(args.out, pixels[p], col, values[i]);
        }
    }

    METHOD void fetch_bias(const conv_args &args, int run, float (&bias)[8]) const
    {
        const float *from = (const float *)args.bias + channel + 32 * run;
        int count = args.bias ? args.channels_out - channel - 32 * run : 0;

        UNROLL
        for (int i = 0; i < 8; i++)
            bias[i] = !VECTORS && i < count ? __ldg(from + i) : 0;
        if (VECTORS && count > 0) {
            *(float4 *)bias = __ldg((const float4 *)from);
            *(float4 *)(bias + 4) = __ldg((const float4 *)from + 1);
        }
    }

    /* Without VECTORS this also stores. */
    METHOD void take(const conv_args &args, const float (&sums)[2][WIDTH / 2])
    {
        UNROLL
        for (int run = 0; run < RUNS; run++) {
            __align__(16) float bias[8];

            fetch_bias(args, run, bias);
            UNROLL
            for (int p = 0; p < 4; p++) {
                float values[8];

                UNROLL
                for (int i = 0; i < 8; i++)
                    values[i] = sums[p / 2][16 * run + i / 2 * 4 + p % 2 * 2 + i % 2] + bias[i];
                if constexpr (VECTORS)
                    round_vector(vectors[run][p], values);
                else
                    store_each(args, run, p, values);
            }
        }
    }
};
