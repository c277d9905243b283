/* Convolution in f32 arithmetic, for any type and alignment. A block of 16x16 threads makes 64
 * pixels of 64 channels. The grid is (tiles of pixels, tiles of channels). */
#include "kernels/cuda/device/common.cuh"
#include "kernels/cuda/device/tile_args.h"

constexpr int THREADS = 16, EACH = PLAIN_CONV_TILE / THREADS;

DEVICE float tap_value(const conv_args &args, int place, int tap, int channel)
{
    int y = place / args.grid_width * args.stride + args.first + tap / args.side * args.dilation;
    int x = place % args.grid_width * args.stride + args.first + tap % args.side * args.dilation;

    y >>= args.doubled;
    x >>= args.doubled;
    if (y < 0 || y >= args.height || x < 0 || x >= args.width || channel >= args.channels_in)
        return 0;
    return load_one(args.image, (i64)y * args.width + x, channel);
}

DEVICE float tap_weight(const conv_args &args, int tap, int in, int out)
{
    if (in >= args.channels_in || out >= args.channels_out)
        return 0;
    return (
        (const float *)args.weights)[((i64)tap * args.channels_in + in) * args.channels_out + out];
}

KERNEL void plain_conv(conv_args args)
{
    __shared__ float values[PLAIN_CONV_TILE][THREADS], weights[THREADS][PLAIN_CONV_TILE];
    int x = threadIdx.x, y = threadIdx.y;
    int place = blockIdx.x * PLAIN_CONV_TILE + y, channel = blockIdx.y * PLAIN_CONV_TILE + x;
    float sums[EACH][EACH] = {};

    for (int tap = 0; tap < args.side * args.side; tap++) {
        for (int in = 0; in < args.channels_in; in += THREADS) {
            for (int i = 0; i < PLAIN_CONV_TILE; i += THREADS) {
                values[y + i][x] = tap_value(args, place + i, tap, in + x);
                weights[y][x + i] = tap_weight(args, tap, in + y, channel + i);
            }
            __syncthreads();
            UNROLL
            for (int k = 0; k < THREADS; k++)
                for (int i = 0; i < EACH; i++)
                    for (int j = 0; j < EACH; j++)
                        sums[i][j] += values[y + THREADS * i][k] * weights[k][x + THREADS * j];
            __syncthreads();
        }
    }
    UNROLL
    for (int i = 0; i < EACH * EACH; i++) {
        int row = place + i / EACH * THREADS, col = channel + i % EACH * THREADS;
        float sum = sums[i / EACH][i % EACH];

        if (row >= args.grid_height * args.grid_width || col >= args.channels_out)
            continue;
        if (args.bias)
            sum += ((const float *)args.bias)[col];
        if (args.add.address)
            sum += load_one(args.add, row, col);
        store_one(args.out, row, col, sum);
    }
}
