/* x * weight^T on Hopper, with scales, bias and ACT applied before the result leaves the registers.
 *
 * Each block walks tiles of 128 rows by WIDTH rows of the weight, which come in two halves. Under
 * GLU one half is gates and the other their values. The two blocks of a cluster mostly have the
 * same weights, and then fetch a half each for both. FP8 operands are e4m3; else bf16. */
// variant for sm_90: WIDTH=256 FP8=0 GLU=1 ACT=1
// variant for sm_90: WIDTH=240 FP8=1 GLU=0 ACT=2
#include "kernels/cuda/device/hopper.cuh"

constexpr int GROUPS = 2, PAIR = 2, HALF = WIDTH / 2, OUT_COLS = GLU ? HALF : WIDTH;
constexpr int SLOT_DEPTH = PRODUCT_ROW_BYTES / (FP8 ? 1 : 2);
constexpr int X_BYTES = PRODUCT_ROWS * PRODUCT_ROW_BYTES, HALF_BYTES = HALF * PRODUCT_ROW_BYTES;
constexpr int BOX_ROW_BYTES = 2 * PRODUCT_BOX_COLS, BOX_BYTES = PRODUCT_BOX_ROWS * BOX_ROW_BYTES;

/* The scales and biases of two adjacent columns. */
struct __align__(16) column_pair
{
    float scale[2], bias[2];
};

typedef ring<PRODUCT_SLOTS, X_BYTES + 2 * HALF_BYTES, PAIR> slot_ring;
typedef ring<1, HALF * sizeof(column_pair)> column_ring;

struct shared_layout {
    static constexpr int BOXES = slot_ring::BYTES; /* two for each warp */
    static constexpr int COLUMNS = BOXES + GROUPS * GROUP_WARPS * 2 * BOX_BYTES;
    static constexpr int BARRIERS = COLUMNS + column_ring::BYTES;
    static_assert(BARRIERS + slot_ring::BARRIER_BYTES + column_ring::BARRIER_BYTES <=
                  HOPPER_SHARED_BYTES);

    slot_ring slots = { shared_base(), shared_base() + BARRIERS };
    column_ring columns = { shared_base() + COLUMNS, slots.barriers + slot_ring::BARRIER_BYTES };
};

/* Where a tile starts in the result. The one after the last lies to the right of it. */
struct corner {
    int row, col;

    METHOD corner(const product_args &args, int tile)
    {
        int down = tiles_of(args.rows, PRODUCT_ROWS), across = tiles_of(args.cols, OUT_COLS);
        int bands = max(1, down / args.band), band = min(tile / (args.band * across), bands - 1);
        int top = band * args.band, height = band == bands - 1 ? down - top : args.band;

        tile -= top * across;
        row = (top + tile % height) * PRODUCT_ROWS;
        col = tile / height * OUT_COLS;
    }

    METHOD int weight_row(const product_args &args, int half) const
    {
        return col + half * (GLU ? args.cols : HALF);
    }
};

/* Both blocks of a cluster take the same number of tiles. */
template <class Visit> DEVICE void each_tile(const product_args &args, Visit visit)
{
    int count = tiles_of(args.rows, PRODUCT_ROWS) * tiles_of(args.cols, OUT_COLS);

    for (int tile = blockIdx.x; tile < count + count % PAIR; tile += gridDim.x)
        visit(tile);
}

DEVICE void produce(slot_ring slots, const product_args &args, const tensor_map &x,
                    const tensor_map &weight)
{
    each_tile(args, [&](int tile) {
        corner at(args, tile);
        bool shared = corner(args, tile ^ 1).col == at.col;
        int own = tile % PAIR, other = 1 - own;

        for (int depth = 0; depth < args.depth; depth += SLOT_DEPTH) {
            slots.fill(X_BYTES + 2 * HALF_BYTES, [&](u32 slot, barrier full) {
                u32 halves = slot + X_BYTES;

                load_box(slot, full, x, depth, at.row);
                if (shared) {
                    load_box_for_pair(halves + own * HALF_BYTES, full, weight, depth,
                                      at.weight_row(args, own));
                    return;
                }
                load_box(halves + own * HALF_BYTES, full, weight, depth, at.weight_row(args, own));
                load_box(halves + other * HALF_BYTES, full, weight, depth,
                         at.weight_row(args, other));
            });
        }
    });
    slots.drain();
}

DEVICE column_pair *column_pairs(const column_ring &columns)
{
    return (column_pair *)__cvta_shared_to_generic(columns.slots);
}

/* A warp stages each tile's scales and biases, so that the consumers never wait for them. */
DEVICE void produce_columns(column_ring columns, const product_args &args)
{
    each_tile(args, [&](int tile) {
        corner at(args, tile);

        columns.wait_empty();
#pragma unroll 2
        for (int i = lane_index(); i < WIDTH; i += 32) {
            int row = min(at.weight_row(args, i / HALF) + i % HALF, (GLU + 1) * args.cols - 1);
            column_pair &to = column_pairs(columns)[i / 2];

            to.scale[i % 2] = FP8 ? __ldg((const float *)args.weight_scale + row) : 1;
            to.bias[i % 2] = args.bias ? __ldg((const float *)args.bias + row) : 0;
        }
        columns.full().arrive();
        columns.advance();
    });
}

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

/* A warp's 16 rows of a tile. */
struct strip {
    float sums[WIDTH / 2];
    float row_scales[2];
    const column_pair *columns; /* the lane's first */

    METHOD void multiply(u32 slot, int group, bool add)
    {
        operand<PRODUCT_ROW_BYTES> x(slot + group * (X_BYTES / GROUPS)), weight(slot + X_BYTES);

        UNROLL
        for (int bytes = 0; bytes < PRODUCT_ROW_BYTES; bytes += 32) {
            if constexpr (FP8)
                wgmma_fp8(sums, x.at(bytes), weight.at(bytes), add || bytes);
            else
                wgmma_bf16(sums, x.at(bytes), weight.at(bytes), add || bytes);
        }
    }

    /* Value i of the lane's four in a block of 8 columns. */
    METHOD float linear(int block, int i) const
    {
        column_pair pair = columns[4 * block];
        float sum = sums[4 * block + i];

        return FP8 ? fmaf(sum * row_scales[i / 2], pair.scale[i % 2], pair.bias[i % 2])
                   : sum + pair.bias[i % 2];
    }

    METHOD float result(int block, int i) const
    {
        float value = activate_quickly(linear(block, i));
        return GLU ? value * linear(block + HALF / 8, i) : value;
    }

    /* The last box moves left to end with the tile, and writes some columns a second time. */
    METHOD void store(const tensor_map &out, int row, int col, u32 boxes, u32 &stored) const
    {
        UNROLL
        for (int next = 0; next < OUT_COLS; next += PRODUCT_BOX_COLS) {
            int first = min(next, OUT_COLS - PRODUCT_BOX_COLS);
            u32 box = boxes + stored++ % 2 * BOX_BYTES, rounded[PRODUCT_BOX_COLS / 16][4];

            UNROLL
            for (int i = 0; i < PRODUCT_BOX_COLS / 4; i++) {
                int block = first / 8 + i / 2;
                rounded[i / 4][i % 4] =
                    bf16_pair(result(block, i % 2 * 2), result(block, i % 2 * 2 + 1));
            }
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

DEVICE void consume(shared_layout shared, const product_args &args, const tensor_map &out, int warp)
{
    u32 boxes = shared_base() + shared.BOXES + warp * 2 * BOX_BYTES, stored = 0;

    each_tile(args, [&](int tile) {
        corner at(args, tile);
        int row = at.row + 16 * warp;
        strip own;

        UNROLL
        for (int h = 0; FP8 && h < 2; h++)
            own.row_scales[h] = __ldg((const float *)args.x_scale +
                                      min(row + 8 * h + lane_index() / 4, args.rows - 1));
        shared.slots.consume(
            tiles_of(args.depth, SLOT_DEPTH),
            [&](u32 slot, int turn) { own.multiply(slot, warp / GROUP_WARPS, turn > 0); },
            [](int) {});
        pin(own.sums);
        shared.columns.wait_full();
        own.columns = column_pairs(shared.columns) + lane_index() % 4;
        own.store(out, row, at.col, boxes, stored);
        column_ring::release(shared.columns.empty());
        shared.columns.advance();
    });
    warp_wait_for_stores<0>();
}

KERNEL void __launch_bounds__((GROUPS + 1) * GROUP_THREADS, 1)
    hopper_product(const __grid_constant__ product_args args, MAP_PARAMETER x, MAP_PARAMETER weight,
                   MAP_PARAMETER out)
{
    shared_layout shared;
    int warp = warp_index();

    if (threadIdx.x == 0) {
        shared.slots.init(GROUPS * GROUP_WARPS);
        shared.columns.init(GROUPS * GROUP_WARPS, 32);
    }
    publish_barriers<PAIR>();
    if (warp < GROUP_WARPS) {
        give_up_registers<40>();
        if (warp == 0 && elected())
            produce(shared.slots, args, x, weight);
        if (warp == 1)
            produce_columns(shared.columns, args);
    } else {
        take_registers<232>();
        consume(shared, args, out, warp - GROUP_WARPS);
    }
}
