/* Attention's queries and keys in rotated int8, and if FP8 is 1 its values in e4m3, for heads of
 * size HEAD; see struct attention_codes. Half a warp holds a head of one row of q or k. */
// variant for sm_90: HEAD=128 KEYS=80 FP8=0
// variant for sm_90: HEAD=96 KEYS=176 FP8=0
// variant for sm_90: HEAD=128 KEYS=128 FP8=1
#include "kernels/cuda/device/rows.cuh"
#include "kernels/cuda/device/softmax.cuh"

constexpr int LANES = CODE_ROW_BYTES / 8, LINES = CODE_THREADS / LANES;
constexpr int GROUP = HEAD & -HEAD; /* of the rotation */

/* Softmax ignores what all keys have in common, so any centre is right, and the mean of a sample is
 * as good as that of all. The golden ratio spreads the sample over an image of any width. */
KERNEL void __launch_bounds__(CODE_THREADS) centre_keys(const __grid_constant__ attention_args args)
{
    constexpr int ITEMS = 8;
    __shared__ run partial[LINES][LANES];
    int head = blockIdx.x, line = threadIdx.x / LANES, col = threadIdx.x % LANES * 8;
    run sum = {};

    EACH_ITEM
    {
        u32 key = __umulhi((item * LINES + line) * 0x9e3779b9u, args.keys);
        run x = load_run<DT_BF16, true>(args.kv, key, head * HEAD + col, HEAD - col);
        EACH_VALUE sum.v[i] += x.v[i];
    }
    partial[line][col / 8] = sum;
    __syncthreads();
    if (threadIdx.x >= HEAD)
        return;
    float all = 0;
    UNROLL
    for (int i = 0; i < LINES; i++)
        all += partial[i][threadIdx.x / 8].v[threadIdx.x % 8];
    ((float *)args.codes.centres)[head * HEAD + threadIdx.x] = all / (ITEMS * LINES);
}

/* Of four codes. NVRTC 12.0 declares __dp4a() but cannot link it. */
DEVICE int add_squares(int sum, int codes)
{
    asm("dp4a.s32.s32 %0, %1, %1, %0;" : "+r"(sum) : "r"(codes));
    return sum;
}

/* A thread's share of KEYS rows of one head. */
struct tile {
    static constexpr int ITEMS = KEYS / LINES;
    int head, rows;
    int index = gridDim.y - 1 - blockIdx.y; /* the rows made last are still in the cache */
    int col = rotated_run(threadIdx.x) % LANES * 8;
    run x[ITEMS];
    float largest[ITEMS] = {};

    METHOD int row(int item) const
    {
        return index * KEYS + item * LINES + threadIdx.x / LANES;
    }

    METHOD int count(int item) const
    {
        return row(item) < rows ? HEAD - col : 0;
    }

    METHOD void load(const tensor &from, const run &centre)
    {
        rotation<GROUP> by;

        EACH_ITEM x[item] =
            load_run<DT_BF16, true>(from, row(item), head * HEAD + col, count(item));
        EACH_ITEM
        {
            EACH_VALUE x[item].v[i] -= row(item) < rows ? centre.v[i] : 0;
            by.apply(x[item].v);
            EACH_VALUE largest[item] = larger_magnitude(largest[item], x[item].v[i]);
            largest[item] = nan_as_infinity(largest[item]);
        }
    }

    /* Returns the sum of the squares of the row's codes, if lengths are wanted. */
    METHOD float store(const tensor &to, int item, float multiplier) const
    {
        int low = int8_quad(x[item].v, multiplier), high = int8_quad(x[item].v + 4, multiplier);

        if (count(item) > 0)
            *(int2 *)element<DT_I8>(to, row(item), head * CODE_ROW_BYTES + col) = { low, high };
        return FP8 ? 0 : lanes_sum(add_squares(add_squares(0, high), low), LANES);
    }
};

DEVICE void round_queries(const attention_args &args, int head)
{
    constexpr int ITEMS = tile::ITEMS;
    tile own = { head, args.queries };
    float2 *scales = (float2 *)args.codes.q_scales + (i64)head * args.queries;

    own.load(args.q, {});
    EACH_ITEM
    {
        float largest = lanes_max(own.largest[item], LANES);
        float squares = own.store(args.codes.q, item, int8_multiplier(largest));
        float scale = largest * (args.scale * (LOG2_E / (INT8_MOST * GROUP)));

        if (own.col == 0 && own.count(item))
            scales[own.row(item)] = { scale, scale * sqrtf(squares) };
    }
}

DEVICE void round_keys(const attention_args &args, int head)
{
    constexpr int ITEMS = tile::ITEMS;
    tile own = { head, args.keys };
    int tiles = tiles_of(args.keys, KEYS);
    float largest = 0;

    own.load(args.kv, load_vector<true>(args.codes.centres, head * HEAD + own.col, HEAD - own.col));
    EACH_ITEM largest = fmaxf(largest, own.largest[item]);
    largest = row_reduce<true>(largest);
    float multiplier = int8_multiplier(largest), scale = largest / INT8_MOST, squares = 0;
    EACH_ITEM squares = fmaxf(squares, own.store(args.codes.k, item, multiplier));
    if (!FP8)
        squares = row_reduce<true>(squares);
    if (threadIdx.x || own.index >= tiles)
        return;
    float2 &scales = ((float2 *)args.codes.k_scales)[head * tiles + own.index];
    scales.x = scale;
    if (!FP8)
        scales.y = scale * sqrtf(squares);
}

/* Which key of a tile lies at a place. Of each 16 scores a lane holds two pairs, eight keys apart,
 * but as the next product's operand they count as four in a row. */
DEVICE int value_key(int place)
{
    return (place & ~14) | (place & 2) << 2 | (place & 12) >> 1;
}

/* A thread turns a square of eight keys by eight columns on its side. */
DEVICE void round_values(const attention_args &args, int head)
{
    constexpr int ITEMS = 8;
    int tiles = tiles_of(args.keys, KEYS), index = gridDim.y - 1 - blockIdx.y;
    int place = (threadIdx.x % 8 + threadIdx.x / 32 % 2 * 8) * 8;
    int col = (threadIdx.x / 8 % 4 + threadIdx.x / 64 * 4) * 8;
    i64 first_row = (i64)(head * tiles + index) * (HEAD + VALUE_EXTRA_ROWS);
    auto key = [&](int item) { return index * KEYS + value_key(place) + value_key(item); };
    run x[ITEMS], turned;
    float largest = 0;

    if (index >= tiles)
        return;
    EACH_ITEM x[item] =
        load_run<DT_BF16, true>(args.kv, key(item), (args.kv_heads + head) * HEAD + col,
                                key(item) < args.keys ? HEAD - col : 0);
    EACH_ITEM EACH_VALUE largest = larger_magnitude(largest, x[item].v[i]);
    largest = row_reduce<true>(nan_as_infinity(largest));
    float multiplier = fp8_multiplier(largest);
    EACH_VALUE
    {
        EACH_ITEM turned.v[item] = x[item].v[i] * multiplier;
        store_run<DT_F8_E4M3, true>(args.codes.v, first_row + col + i, place, HEAD - col, turned);
    }
    EACH_ITEM turned.v[item] = col == 0 && key(item) < args.keys;
    if (col / 8 < VALUE_EXTRA_ROWS)
        store_run<DT_F8_E4M3, true>(args.codes.v, first_row + HEAD + col / 8, place, 8, turned);
    if (threadIdx.x == 0)
        ((float2 *)args.codes.k_scales)[head * tiles + index].y = largest / FP8_MAX;
}

/* blockIdx.x counts the heads of q, then those of k, and then those of v. */
KERNEL void __launch_bounds__(CODE_THREADS) round_heads(const __grid_constant__ attention_args args)
{
    if (blockIdx.x < args.query_heads)
        round_queries(args, blockIdx.x);
    else if (!FP8 || blockIdx.x < args.query_heads + args.kv_heads)
        round_keys(args, blockIdx.x - args.query_heads);
    else
        round_values(args, blockIdx.x - args.query_heads - args.kv_heads);
}
