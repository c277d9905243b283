/* x * weight^T on Hopper, with scales, bias and ACT applied before the result leaves the registers.
 *
 * Each block walks tiles of 128 rows by WIDTH rows of the weight, which come in two halves. Under
 * GLU one half is gates and the other their values. The two blocks of a cluster mostly have the
 * same weights, and then fetch a half each for both. FP8 operands are e4m3; else bf16. */
// variant for sm_90: WIDTH=256 FP8=0 GLU=1 ACT=1 ROPE=0
// variant for sm_90: WIDTH=240 FP8=1 GLU=0 ACT=2 ROPE=0
// variant for sm_90: WIDTH=192 FP8=1 GLU=0 ACT=0 ROPE=1
#include "kernels/cuda/device/product_strip.cuh"

constexpr int GROUPS = 2, PAIR = 2;
constexpr int SLOT_DEPTH = PRODUCT_ROW_BYTES / (FP8 ? 1 : 2);
constexpr int X_BYTES = PRODUCT_ROWS * PRODUCT_ROW_BYTES, HALF_BYTES = HALF * PRODUCT_ROW_BYTES;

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

DEVICE void multiply_slot(float (&sums)[WIDTH / 2], u32 slot, int group, bool add)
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

DEVICE void consume(shared_layout shared, const product_args &args, const tensor_map &out, int warp)
{
    u32 boxes = shared_base() + shared.BOXES + warp * 2 * BOX_BYTES, stored = 0;
    strip own = { args }; /* out here, so that the epilogue works in the sums' own registers */

    each_tile(args, [&](int tile) {
        corner at(args, tile);

        own.row = at.row + 16 * warp;
        own.col = at.col;
        shared.slots.consume<strip::PIECES>(
            tiles_of(args.depth, SLOT_DEPTH),
            [&](u32 slot, bool add) { multiply_slot(own.sums, slot, warp / GROUP_WARPS, add); },
            [&](int piece) { own.fetch(piece); });
        pin(own.sums);
        shared.columns.wait_full();
        own.scale_and_bias(column_pairs(shared.columns));
        if (ROPE) {
            own.rope(0);
            own.rope(1);
        }
        own.store(out, boxes, stored);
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
        give_up_registers<24>();
        if (warp == 0 && elected())
            produce(shared.slots, args, x, weight);
        if (warp == 1)
            produce_columns(shared.columns, args);
    } else {
        take_registers<240>();
        consume(shared, args, out, warp - GROUP_WARPS);
    }
}
