/* OP_LINEAR on our own Hopper kernel, where it beats cuBLASLt followed by a row kernel. */
#include <stdio.h>

#include "base/size.h"
#include "kernels/cuda/device/tile_args.h"
#include "kernels/cuda/hopper.h"
#include "kernels/cuda/ops.h"

enum {
    MIN_ROWS = 1024, /* with fewer, cuBLASLt's smaller tiles fill the card better */
    BAND_TILES = 16,
};

static const int widths[] = { 256, 240, 192 };

/* With a rope, each half of a tile is a head. */
static bool suits_width(const struct node *node, int width)
{
    return !node->in[1].buffer || (width == 2 * node->as.linear.rope.heads.size && width % 32 == 0);
}

static int out_cols(const struct node *node)
{
    return node->as.linear.layer.weight->rows / (node->as.linear.glu ? 2 : 1);
}

static uint64_t tile_count(const struct node *node, int width)
{
    return ceil_div(node->in[0].rows, PRODUCT_ROWS) *
           ceil_div(node->as.linear.layer.weight->rows, width);
}

/* The width whose last wave of tiles wastes least. It has no effect on the result. 0 if none suits.
 */
static int tile_width(const struct card *card, const struct node *node)
{
    enum { OVERHEAD = 16 }; /* of a tile, in columns' worth of time */
    uint64_t least = UINT64_MAX;
    int best = 0;

    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        uint64_t waves = ceil_div(tile_count(node, widths[i]), card->multiprocessors);
        if (suits_width(node, widths[i]) && waves * (widths[i] + OVERHEAD) < least) {
            least = waves * (widths[i] + OVERHEAD);
            best = widths[i];
        }
    }
    return best;
}

bool hopper_product_takes(const struct card *card, const struct plan *plan, const struct node *node)
{
    val x = node->in[0], table = node->in[1];
    bool fused = node->as.linear.glu || node->as.linear.act != ACT_NONE || table.buffer;

    if (!card->hopper || x.rows < MIN_ROWS || node->out.dtype != DT_BF16)
        return false;
    if (!val_aligned(plan, x, 16) || !val_aligned(plan, node->out, 16) || x.cols % 16 ||
        out_cols(node) % 8)
        return false;
    if (!val_aligned(plan, table, 8) || node->as.linear.rope.halves || !tile_width(card, node))
        return false;
    return x.dtype == DT_F8_E4M3 || (x.dtype == DT_BF16 && fused);
}

static struct product_args describe(const struct launch *at, const struct node *node)
{
    const struct linear *layer = &node->as.linear.layer;
    const struct rope *rope = &node->as.linear.rope;

    return (struct product_args){
        .x_scale = launch_tensor(at, node->in_scale).address,
        .weight_scale = launch_weight(at, layer->weight).scales,
        .bias = launch_weight(at, layer->bias).values,
        .rows = node->in[0].rows,
        .cols = out_cols(node),
        .depth = node->in[0].cols,
        .band = BAND_TILES,
        .table = launch_tensor(at, node->in[1]),
        .q_gain = launch_weight(at, rope->q_gain).values,
        .k_gain = launch_weight(at, rope->k_gain).values,
        .query_heads = rope->heads.query,
        .turned_heads = rope->heads.query + rope->heads.kv,
        .eps = rope->eps,
    };
}

static enum status launch_width(const struct launch *at, const struct node *node, int width,
                                struct error *err)
{
    const struct weight *matrix = node->as.linear.layer.weight;
    struct placed weight = launch_weight(at, matrix);
    struct product_args args = describe(at, node);
    bool fp8 = weight.dtype == DT_F8_E4M3;
    int slot_depth = PRODUCT_ROW_BYTES / (fp8 ? 1 : 2);
    const struct boxes boxes[] = {
        { launch_tensor(at, node->in[0]), { args.depth, args.rows }, { slot_depth, PRODUCT_ROWS } },
        { { weight.values, args.depth, weight.dtype },
          { args.depth, matrix->rows },
          { slot_depth, width / 2 } },
        { launch_tensor(at, node->out),
          { args.cols, args.rows },
          { PRODUCT_BOX_COLS, PRODUCT_BOX_ROWS } },
    };
    CUtensorMap maps[COUNT_OF(boxes)];
    char defines[64];

    for (size_t i = 0; i < COUNT_OF(boxes) && !at->rehearsal; i++)
        TRY(hopper_map(&boxes[i], &maps[i], err));
    snprintf(defines, sizeof defines, "WIDTH=%d FP8=%d GLU=%d ACT=%d ROPE=%d", width, fp8,
             node->as.linear.glu, node->as.linear.act, node->in[1].buffer != 0);
    struct kernel_call call = hopper_call(at->card, tile_count(node, width), 2, 2);
    call.source = "hopper_product.cu";
    call.name = "hopper_product";
    call.defines = defines;
    return launch_kernel(at, &call, (void *[]){ &args, &maps[0], &maps[1], &maps[2] }, err);
}

enum status hopper_product_launch(const struct launch *at, const struct node *node,
                                  struct error *err)
{
    /* Another prompt's length may want another width, and is not to wait for the compiler. */
    for (size_t i = 0; i < COUNT_OF(widths) && at->rehearsal; i++)
        if (suits_width(node, widths[i]))
            TRY(launch_width(at, node, widths[i], err));
    return launch_width(at, node, tile_width(at->card, node), err);
}
