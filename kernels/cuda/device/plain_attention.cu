/* Attention in f32 arithmetic, for any type, size and alignment: a warp for each query and head.
 * Shared memory holds each warp's query and sums. */
#include "kernels/cuda/device/softmax.cuh"

KERNEL void plain_attention(attention_args args)
{
    extern __shared__ float rows[];
    float *query = rows + 2 * args.size * warp_index(), *sums = query + args.size;
    int row = blockIdx.x * PLAIN_ATTENTION_WARPS + warp_index(), lane = lane_index();
    head_columns head(args, blockIdx.y);
    float most = minus_infinity(), total = 0;

    if (row >= args.length)
        return;
    for (int c = lane; c < args.size; c += 32) {
        query[c] = load_one(args.qkv, row, head.q + c);
        sums[c] = 0;
    }
    for (int key = 0; key < (args.causal ? row + 1 : args.length); key++) {
        float score = 0;

        for (int c = lane; c < args.size; c += 32)
            score += query[c] * load_one(args.qkv, key, head.k + c);
        score = lanes_sum(score) * args.scale;
        if (args.softcap)
            score = args.softcap * tanhf(score / args.softcap);

        float before = most;
        most = fmaxf(most, score);
        float decay = expf(before - most), weight = expf(score - most);
        total = total * decay + weight;
        for (int c = lane; c < args.size; c += 32)
            sums[c] = sums[c] * decay + weight * load_one(args.qkv, key, head.v + c);
    }
    for (int c = lane; c < args.size; c += 32)
        store_one(args.out, row, head.q + c, sums[c] / total);
}
