/* OP_LINEAR on our own Hopper kernel, where it beats cuBLASLt followed by a row kernel. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "base/size.h"
#include "kernels/cuda/device/tile_args.h"
#include "kernels/cuda/ops/hopper.h"
#include "kernels/cuda/ops/ops.h"

/* With fewer, cuBLASLt's smaller tiles fill the card better; but its int8 is slow on Hopper. */
enum { MIN_ROWS = 1024 };

enum { CLUSTER = 2, TILE_ROWS = PRODUCT_STRIPS * WGMMA_ROWS };

/* With bands of about this height, the tiles of one wave make a square. */
enum { MOST_BAND_TILES = 12 };

static int out_cols(const struct node *node)
{
    return node->as.linear.layer.weight->rows / (node->as.linear.glu ? 2 : 1);
}

/* Under a rope, a tile is one head. */
static int tile_width(const struct node *node)
{
    return node->in[LINEAR_TABLE].buffer ? node->as.linear.rope.heads.size : PRODUCT_WIDTH;
}

static uint64_t clusters_across(const struct node *node)
{
    return ceil_div(ceil_div(node->as.linear.layer.weight->rows, tile_width(node)), CLUSTER);
}

/* Before that is fused, or after. */
static bool feeds_residual(const struct plan *plan, const struct node *linear)
{
    bool feeds = linear->in[LINEAR_ADD].buffer;

    for (const struct node *node = linear; !feeds && node < plan->nodes + plan->node_count; node++)
        feeds = node->op == OP_NORM && node->in[NORM_H].buffer == linear->out.buffer;
    return feeds;
}

/* Whether the block has another residual of this shape, as an image and a text have one each. */
static bool has_twin(const struct plan *plan, const struct weight *matrix)
{
    for (const struct node *node = plan->nodes; node < plan->nodes + plan->node_count; node++) {
        const struct weight *other = node->op == OP_LINEAR ? node->as.linear.layer.weight : matrix;

        if (other != matrix && other->block == matrix->block && other->rows == matrix->rows &&
            other->cols == matrix->cols && feeds_residual(plan, node))
            return true;
    }
    return false;
}

/* In bf16 a fused residual pays where it lets a short text share the image's launch, and costs
 * where the text is long. A prompt's length must not choose its kernels, so the bias stands in for
 * it: the models that pad their text have none. */
static bool gains_by_residual(const struct plan *plan, const struct node *node)
{
    const struct linear *layer = &node->as.linear.layer;

    return node->in[LINEAR_ADD].buffer && layer->bias && has_twin(plan, layer->weight);
}

/* In bf16, cuBLASLt's choice of tiles makes up for most epilogues but an activation or a rope. The
 * short products of a plan that has tall ones come here too, since they can be halves of pairs. */
static bool is_faster_here(const struct plan *plan, const struct node *node)
{
    enum dtype operand = node->in[LINEAR_X].dtype;
    bool fused =
        node->as.linear.glu || node->as.linear.act != ACT_NONE || node->in[LINEAR_TABLE].buffer;

    if (operand == DT_I8)
        return true;
    return plan->nominal_rows >= MIN_ROWS &&
           (operand == DT_F8_E4M3 ||
            (operand == DT_BF16 && (fused || gains_by_residual(plan, node))));
}

bool hopper_product_takes(const struct card *card, const struct plan *plan, const struct node *node)
{
    val x = node->in[LINEAR_X], table = node->in[LINEAR_TABLE], add = node->in[LINEAR_ADD];

    if (!card->hopper || !card_trusts(card, "hopper_product.cu") || !is_faster_here(plan, node) ||
        node->out.dtype != (add.buffer ? add.dtype : DT_BF16))
        return false;
    if (!val_aligned(plan, x, 16) || !val_aligned(plan, node->out, 16) || x.cols % 16 ||
        out_cols(node) % 8 || node->as.linear.layer.weight->rows < tile_width(node))
        return false;
    return val_aligned(plan, table, node->as.linear.rope.halves ? 16 : 8) &&
           val_aligned(plan, add, 8) && val_aligned(plan, node->in[LINEAR_GATE], 8) &&
           (tile_width(node) == 96 || tile_width(node) == 128);
}

/* What hopper_product.cu is compiled for. */
struct variant {
    char defines[96];
};

static struct variant variant_of(const struct node *node)
{
    struct variant variant;

    snprintf(variant.defines, sizeof variant.defines,
             "WIDTH=%d OPERAND=%d BIAS=%d GLU=%d ACT=%d ROPE=%d ADD=%d", tile_width(node),
             node->in[LINEAR_X].dtype, node->as.linear.layer.bias != NULL, node->as.linear.glu,
             node->as.linear.act,
             node->in[LINEAR_TABLE].buffer ? 1 + node->as.linear.rope.halves : 0,
             node->in[LINEAR_ADD].dtype);
    return variant;
}

bool hopper_product_pairs(const void *card, const struct plan *plan, const struct node *tall,
                          const struct node *small)
{
    const struct weight *a = tall->as.linear.layer.weight, *b = small->as.linear.layer.weight;

    return a->rows == b->rows && a->cols == b->cols && hopper_product_takes(card, plan, tall) &&
           hopper_product_takes(card, plan, small) &&
           !strcmp(variant_of(tall).defines, variant_of(small).defines);
}

static struct product_args describe(const struct launch *at, const struct node *node)
{
    const struct linear *layer = &node->as.linear.layer;
    const struct rope *rope = &node->as.linear.rope;

    return (struct product_args){
        .x_scale = launch_tensor(at, node->in_scale).address,
        .weight_scale = launch_weight(at, layer->weight).scales,
        .bias = launch_weight(at, layer->bias).values,
        .gate = launch_tensor(at, node->in[LINEAR_GATE]).address,
        .add = launch_tensor(at, node->in[LINEAR_ADD]),
        .out = launch_tensor(at, node->out),
        .rows = node->out.rows,
        .cols = out_cols(node),
        .table = launch_tensor(at, node->in[LINEAR_TABLE]),
        .q_gain = launch_weight(at, rope->q_gain).values,
        .k_gain = launch_weight(at, rope->k_gain).values,
        .query_heads = rope->heads.query,
        .turned_heads = rope->heads.query + rope->heads.kv,
        .eps = rope->eps,
    };
}

/* As in struct product_maps. The kernel stores an f32 result without a map. */
enum { MAP_X, MAP_STRIP, MAP_WEIGHT, MAP_OUT, MAPS };

static enum status make_maps(const struct launch *at, const struct node *node,
                             CUtensorMap maps[MAPS], struct error *err)
{
    const struct weight *matrix = node->as.linear.layer.weight;
    struct placed weight = launch_weight(at, matrix);
    val x = node->in[LINEAR_X];
    int depth = PRODUCT_ROW_BYTES / dtype_bytes(x.dtype), width = tile_width(node);
    const struct boxes boxes[MAPS] = {
        [MAP_X] = { launch_tensor(at, x), { x.cols, x.rows }, { depth, TILE_ROWS / CLUSTER } },
        [MAP_STRIP] = { launch_tensor(at, x), { x.cols, x.rows }, { depth, WGMMA_ROWS / CLUSTER } },
        [MAP_WEIGHT] = { { weight.values, x.cols, weight.dtype },
                         { x.cols, matrix->rows },
                         { depth, node->as.linear.glu ? width / 2 : width } },
        [MAP_OUT] = { launch_tensor(at, node->out),
                      { node->out.cols, x.rows },
                      { PRODUCT_BOX_COLS, PRODUCT_BOX_ROWS } },
    };

    assert(weight.dtype == x.dtype);
    for (int i = 0; i < (node->out.dtype == DT_F32 ? MAP_OUT : MAPS); i++)
        TRY(hopper_map(&boxes[i], &maps[i], err));
    return ST_OK;
}

/* The tiles of one product or two, for `clusters` pairs of blocks. Each product starts a strip. */
static struct product_pair lay_out_tiles(const struct node *nodes, int count, int clusters)
{
    int rows[] = { nodes[0].out.rows, count > 1 ? nodes[1].out.rows : 0 };
    int down = ceil_div(round_up(rows[0], WGMMA_ROWS) + rows[1], TILE_ROWS);
    int places = down * clusters_across(nodes), last_wave = places % clusters;

    return (struct product_pair){
        .depth = nodes->in[LINEAR_X].cols,
        .down = { ceil_div(rows[0], TILE_ROWS), ceil_div(rows[1], TILE_ROWS) },
        .all_down = down,
        .band = ceil_div(down, ceil_div(down, MOST_BAND_TILES)),
        .uncut = places - last_wave,
        .pieces = MIN(clusters / MAX(last_wave, 1), PRODUCT_STRIPS),
    };
}

/* The proof runs each of these paths through the kernel. */
static void observe_paths(const struct launch *at, const struct node *node,
                          const struct product_pair *both)
{
    const struct {
        const char *name;
        bool taken;
    } paths[] = {
        { "glu", node->as.linear.glu },
        { "rope", node->in[LINEAR_TABLE].buffer },
        { "residual", node->in[LINEAR_ADD].buffer },
        { "pair", both->down[1] },
        { "whole wave", both->uncut },
    };

    for (size_t i = 0; i < COUNT_OF(paths); i++)
        if (paths[i].taken)
            launch_observe(at, "hopper_product.cu", paths[i].name);
}

enum status hopper_product_launch(const struct launch *at, const struct node *nodes, int count,
                                  struct error *err)
{
    struct product_pair both = lay_out_tiles(nodes, count, at->card->multiprocessors / CLUSTER);
    struct variant variant = variant_of(nodes);
    uint64_t blocks = CLUSTER * clusters_across(nodes) * both.all_down * both.pieces;
    struct kernel_call call = hopper_call(at->card, blocks, 2, CLUSTER);
    CUtensorMap maps[2][MAPS] = { 0 };

    for (int i = 0; i < count && !at->dry_run; i++) {
        both.each[i] = describe(at, &nodes[i]);
        TRY(make_maps(at, &nodes[i], maps[i], err));
    }
    observe_paths(at, nodes, &both);
    call.source = "hopper_product.cu";
    call.name = "hopper_product";
    call.defines = variant.defines;
    return launch_kernel(at, &call, (void *[]){ &both, maps }, err);
}
