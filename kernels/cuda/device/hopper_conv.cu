/* Convolution of stride 1 on Hopper. Each block walks tiles of 16x16 places by WIDTH channels.
 *
 * A slot holds one slice of channels for one tap in x: the tile's lines with those above and below
 * that it reads, and the weights of all SIDE taps in y. A tap in y only moves the operand's start,
 * so the image is fetched SIDE times rather than SIDE^2. The copy engine supplies the padding. */
// variant for sm_90: WIDTH=128 VECTORS=1 SIDE=3
// variant for sm_90: WIDTH=32 VECTORS=0 SIDE=2
#include "kernels/cuda/device/conv.cuh"
#include "kernels/cuda/device/hopper.cuh"

constexpr int GROUPS = 2, LINE_BYTES = HOPPER_CONV_SIDE * CONV_ROW_BYTES;
constexpr int WEIGHT_BYTES = SIDE * WEIGHT_TILE_BYTES;
constexpr int SLOT_BYTES = HOPPER_CONV_PATCH_BYTES + WEIGHT_BYTES;
typedef ring<(HOPPER_SHARED_BYTES - 1024) / SLOT_BYTES, SLOT_BYTES> slot_ring;

/* Calls visit(part, y, x) for this block's tiles. */
template <class Visit> DEVICE void each_tile(const conv_args &args, Visit visit)
{
    int parts = conv_part::count(args), across = tiles_of(args.grid_width, HOPPER_CONV_SIDE);
    int count = parts * across * tiles_of(args.grid_height, HOPPER_CONV_SIDE);

    for (int tile = blockIdx.x; tile < count; tile += gridDim.x)
        visit(conv_part(args, tile % parts), tile / parts / across * HOPPER_CONV_SIDE,
              tile / parts % across * HOPPER_CONV_SIDE);
}

DEVICE void produce(slot_ring slots, const conv_args &args, const tensor_map &image)
{
    int bytes = (HOPPER_CONV_SIDE + (SIDE - 1) * args.dilation) * LINE_BYTES + WEIGHT_BYTES;

    each_tile(args, [&](conv_part part, int y, int x) {
        for (int channel = 0; channel < args.channels_in; channel += CONV_SLICE) {
            for (int tap = 0; tap < SIDE; tap++, part.weights += WEIGHT_BYTES) {
                slots.fill(bytes, [&](u32 slot, barrier full) {
                    load_box(slot, full, image, channel, x + part.first_x + tap * args.dilation,
                             y + part.first_y);
                    load_bytes(slot + HOPPER_CONV_PATCH_BYTES, full, part.weights, WEIGHT_BYTES);
                });
            }
        }
    });
}

/* A warpgroup has 8 lines of the tile, in two products of 4: one line a warp. */
DEVICE void consume(slot_ring slots, const conv_args &args, int warp)
{
    int group = warp / GROUP_WARPS, first_line = 8 * group;
    int count = tiles_of(args.channels_in, CONV_SLICE) * SIDE;

    each_tile(args, [&](conv_part part, int y, int x) {
        conv_results results;
        float sums[2][WIDTH / 2];

        UNROLL
        for (int p = 0; p < 4; p++)
            results.pixels[p] = part.pixel(args, y + first_line + p / 2 * 4 + warp % GROUP_WARPS,
                                           x + p % 2 * 8 + lane_index() / 4);
        results.channel = part.channel + lane_index() % 4 * 8;
        results.fetch_addends(args);
        slots.consume(group, count, [&](u32 slot, bool add) {
            operand<CONV_ROW_BYTES> lines(slot + first_line * LINE_BYTES);
            operand<CONV_ROW_BYTES> weights(slot + HOPPER_CONV_PATCH_BYTES);

            UNROLL
            for (int step = 0; step < 2 * SIDE; step++) {
                int tap = step / 2, depth_bytes = step % 2 * 32;

                UNROLL
                for (int s = 0; s < 2; s++)
                    wgmma_bf16(sums[s],
                               lines.at((4 * s + tap * args.dilation) * LINE_BYTES + depth_bytes),
                               weights.at(tap * WEIGHT_TILE_BYTES + depth_bytes), add || step);
            }
        });
        pin(sums[0]);
        pin(sums[1]);
        results.store(args, sums);
    });
}

KERNEL void __launch_bounds__((GROUPS + 1) * GROUP_THREADS, 1)
    hopper_conv(const __grid_constant__ conv_args args, MAP_PARAMETER image)
{
    slot_ring slots = { shared_base(), shared_base() + slot_ring::BYTES };
    int warp = warp_index();

    if (threadIdx.x == 0)
        slots.init(GROUPS * GROUP_WARPS);
    publish_barriers<1>();
    if (warp < GROUP_WARPS) {
        give_up_registers<24>();
        if (warp == 0 && elected())
            produce(slots, args, image);
    } else {
        take_registers<240>();
        consume(slots, args, warp - GROUP_WARPS);
    }
}
