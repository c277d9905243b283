/* OP_CONV2D. A task copies a tile of the image and its border into a left operand, where each tap
 * of the kernel is the same pixels at another offset. The sums run on through the border's columns,
 * which are thrown away. A strided or widely dilated kernel gets a copy for each tap instead.
 *
 * Doubling and then convolving by 3x3 gives each corner of a doubled pixel a 2x2 kernel of its own
 * over the original image, at 4/9 of the work. */
#include <string.h>

#include "kernels/cpu/run.h"

enum { TILE_WIDTH = 64, MAX_BORDER = 4, CORNERS = 4, TASK_PRODUCTS = 1 << 22, MAX_AHEAD = 512 };

struct conv_job {
    const struct run *run;
    const struct node *node;
    const struct conv *conv;
    int channels, planes, block_planes; /* of the input */
    int height, width;                  /* of what the tiles cover: the input if `folded` */
    bool folded;                        /* an upsampling, as four small kernels */
    bool copy_per_tap;
    int corners, taps, border;
    int tile_height, tile_width, tile_cols; /* columns are channels of the result */
    int pitch;                              /* pixels from a line of a copy to the next */
    int tiles_across, tiles_down, col_blocks, panels;
    int64_t copy_bytes, plane_bytes, panel_bytes, sum_stride;
    struct needs needs;
    uint64_t right_at, bias_at;                            /* in scratch */
    uint64_t left_at, sums_at, dense_at, lines_at, sum_at; /* in a workspace */
};

struct tile {
    int top, left, height, width;
    int first_col, cols;
    int corner, member;
};

static void divide(struct conv_job *job)
{
    const struct cpu_kernels *kernels = job->run->kernels;
    int cols = job->node->out.cols;
    job->tile_cols = round_up(ceil_div(cols, ceil_div(cols, kernels->block_cols)), TILE_COLS);
    job->col_blocks = ceil_div(cols, job->tile_cols);
    job->tile_width = ceil_div(job->width, ceil_div(job->width, TILE_WIDTH));
    job->tiles_across = ceil_div(job->width, job->tile_width);
    job->pitch = job->tile_width + 2 * job->border;

    /* As tall as the cache allows, but leaving every thread the same number of tiles. */
    uint64_t per_band = (uint64_t)job->tiles_across * job->col_blocks * job->corners;
    uint64_t worthwhile =
        ceil_div(TASK_PRODUCTS, (uint64_t)job->pitch * job->tile_cols * job->channels * job->taps);
    uint64_t bands = ceil_div(job->height, MAX(1, kernels->block_rows / job->pitch));
    uint64_t even = round_up(bands * per_band, job->run->threads) / per_band;
    job->tile_height =
        MIN(ceil_div(job->height, bands), MAX(ceil_div(job->height, even), worthwhile));
    job->tiles_down = ceil_div(job->height, job->tile_height);
}

static struct conv_job lay_out(const struct run *run, const struct node *node)
{
    const struct cpu_kernels *kernels = run->kernels;
    const struct conv *conv = &node->as.conv;
    int side = conv->kernel->side, reach = side / 2 * conv->dilation;
    struct conv_job job = { .run = run, .node = node, .conv = conv, .channels = node->in[0].cols };
    job.folded = conv->upsample && !conv->downsample && reach == 1;
    job.copy_per_tap = conv->downsample || reach > MAX_BORDER;
    job.corners = job.folded ? CORNERS : 1;
    job.taps = job.folded ? 4 : side * side;
    job.border = job.copy_per_tap ? 0 : reach;
    val covered = job.folded ? node->in[0] : node->out;
    job.width = covered.width;
    job.height = covered.rows / covered.width;
    job.planes = ceil_div(job.channels, step_depth(kernels->operand));
    /* Taps share their cache lines, so a block can be deeper than a plain product's. */
    job.block_planes = MIN(job.planes, MAX(1, kernels->block_steps / (job.taps > 1 ? 4 : 1)));
    job.panels = round_up(node->out.cols, TILE_COLS) / PANEL_COLS;
    job.panel_bytes = (int64_t)job.planes * job.taps * PANEL_STEP_BYTES;
    divide(&job);

    int pixels = (job.tile_height + 2 * job.border) * job.pitch;
    job.copy_bytes = (int64_t)pixels * STEP_BYTES;
    job.plane_bytes = plane_bytes_for(kernels, job.copy_per_tap ? pixels * job.taps : pixels);
    job.sum_stride = job.tile_cols + PANEL_COLS;
    uint64_t sum_rows = round_up(job.tile_height * job.pitch, kernels->tile_rows);
    uint64_t dense_bytes = round_up(conv->kernel->cols, PANEL_COLS) * PANEL_COLS * sizeof(float);

    uint64_t *scratch = &job.needs.scratch_bytes, *workspace = &job.needs.workspace_bytes;
    job.right_at = reserve(scratch, (uint64_t)job.corners * job.panels * job.panel_bytes);
    job.bias_at = reserve(scratch, node->out.cols * sizeof(float));
    job.left_at = reserve(workspace, job.block_planes * job.plane_bytes);
    job.sums_at = reserve(workspace, sum_rows * job.sum_stride * sizeof(float));
    job.dense_at = reserve(workspace, dense_bytes);
    job.lines_at = reserve(workspace, dense_bytes);
    job.sum_at = reserve(workspace, step_depth(kernels->operand) * PANEL_COLS * sizeof(float));
    return job;
}

/* Along one axis, whether tap `fine` of 3 falls on pixel `coarse` of the 2 that `corner` sees. */
static bool falls_on(int corner, int fine, int coarse)
{
    return (corner + fine + 1) / 2 - corner == coarse;
}

/* sum[depth][PANEL_COLS]: the taps of a 3x3 kernel that make up one of a corner's 2x2. */
static void fold_tap(const struct conv_job *job, struct grid sum, struct grid first_tap, int depth,
                     int corner, int tap)
{
    struct map map = { .out = sum, .rows = depth, .cols = PANEL_COLS };
    for (int fine = 0; fine < MAX_TAPS; fine++) {
        if (falls_on(corner / 2, fine / 3, tap / 2) && falls_on(corner % 2, fine % 3, tap % 2)) {
            map.x = grid_at(first_tap, 0, fine * PANEL_COLS);
            job->run->kernels->rows->map(&map);
            map.plus = sum;
        }
    }
}

static void pack_panel(const struct conv_job *job, int panel, int member)
{
    const struct run *run = job->run;
    const struct row_kernels *rows = run->kernels->rows;
    const struct weight *kernel = job->conv->kernel;
    enum dtype operand = run->kernels->operand;
    int count = MAX(0, MIN(PANEL_COLS, kernel->rows - panel * PANEL_COLS));
    float *dense = workspace_at(run, member, job->dense_at);
    float *lines = workspace_at(run, member, job->lines_at); /* [channel][tap][PANEL_COLS] */
    struct grid sum = grid_of(workspace_at(run, member, job->sum_at), PANEL_COLS);
    weight_expand(run, kernel, (int64_t)panel * PANEL_COLS, count, dense);
    rows->pack_right((char *)lines, DT_F32, grid_of(dense, kernel->cols), count, kernel->cols);

    struct grid by_channel = grid_of(lines, (int64_t)kernel->side * kernel->side * PANEL_COLS);
    for (int corner = 0; corner < job->corners; corner++) {
        char *to = scratch_at(run, job->node,
                              job->right_at + (corner * job->panels + panel) * job->panel_bytes);
        for (int channel = 0; channel < job->channels; channel += step_depth(operand)) {
            int depth = MIN(step_depth(operand), job->channels - channel);
            for (int tap = 0; tap < job->taps; tap++, to += PANEL_STEP_BYTES) {
                if (job->folded)
                    fold_tap(job, sum, grid_at(by_channel, channel, 0), depth, corner, tap);
                struct grid from =
                    job->folded ? sum : grid_at(by_channel, channel, tap * PANEL_COLS);
                rows->pack_right_lines(to, operand, from, depth, PANEL_COLS);
            }
        }
    }
}

static void pack_panels(const void *job, int first, int count, int member)
{
    for (int panel = first; panel < first + count; panel++)
        pack_panel(job, panel, member);
}

/* Copy `pitch` pixels of line y, from x on, as the kernel sees them: doubled, strided, padded. */
static void copy_line(const struct conv_job *job, char *to, int y, int x, int channel, int depth)
{
    const struct cpu_kernels *kernels = job->run->kernels;
    val image = job->node->in[0];
    int zoom = job->conv->upsample && !job->folded ? 2 : 1, stride = job->conv->downsample ? 2 : 1;
    int width = image.width * zoom, planes = ceil_div(depth, step_depth(kernels->operand));
    bool inside = y >= 0 && y < image.rows / image.width * zoom;
    struct grid pixels = val_grid(job->run, image);
    for (int i = 0, count; i < job->pitch; i += count, x += count * stride) {
        char *at = to + (int64_t)i * STEP_BYTES;
        if (inside && x >= 0 && x < width) {
            count = zoom == 2 ? 1 : MIN(job->pitch - i, (int)ceil_div(width - x, stride));
            struct grid from =
                grid_at(pixels, (int64_t)(y / zoom) * image.width + x / zoom, channel);
            from.stride *= stride;
            kernels->rows->pack_left(at, job->plane_bytes, kernels->operand, from, count, depth);
        } else {
            count = inside && x < 0 ? 1 : job->pitch - i;
            for (int plane = 0; plane < planes; plane++)
                memset(at + plane * job->plane_bytes, 0, (size_t)count * STEP_BYTES);
        }
    }
}

static void copy_tile(const struct conv_job *job, const struct tile *tile, int channel, int depth)
{
    const struct conv *conv = job->conv;
    int side = conv->kernel->side, stride = conv->downsample ? 2 : 1;
    int padding = conv->downsample ? 0 : side / 2 * conv->dilation;
    char *left = workspace_at(job->run, tile->member, job->left_at);
    for (int copy = 0; copy < (job->copy_per_tap ? job->taps : 1); copy++) {
        int top = tile->top * stride - padding + copy / side * conv->dilation;
        int x = tile->left * stride - padding + copy % side * conv->dilation;
        for (int line = 0; line < tile->height + 2 * job->border; line++)
            copy_line(job, left + copy * job->copy_bytes + (int64_t)line * job->pitch * STEP_BYTES,
                      top + line * stride, x, channel, depth);
    }
}

static int64_t tap_offset(const struct conv_job *job, int corner, int tap)
{
    if (job->copy_per_tap)
        return tap * job->copy_bytes;
    int side = job->folded ? 2 : job->conv->kernel->side;
    int64_t down = tap / side * job->border + corner / 2;
    return (down * job->pitch + tap % side * job->border + corner % 2) * STEP_BYTES;
}

static void finish(const struct conv_job *job, const struct tile *tile, float *sums)
{
    const struct run *run = job->run;
    const struct node *node = job->node;
    const float *bias = scratch_at(run, node, job->bias_at);
    int zoom = job->folded ? 2 : 1;
    for (int line = 0; line < tile->height; line++) {
        int64_t y = (tile->top + line) * zoom + tile->corner / 2;
        int64_t pixel = y * node->out.width + tile->left * zoom + tile->corner % 2;
        struct map map = {
            .out = grid_at(val_grid(run, node->out), pixel, tile->first_col),
            .x = grid_at(grid_of(sums, job->sum_stride), (int64_t)line * job->pitch, 0),
            .rows = tile->width,
            .cols = tile->cols,
            .shift = job->conv->bias ? bias + tile->first_col : NULL,
            .plus = grid_at(val_grid(run, node->in[1]), pixel, tile->first_col),
        };
        map.out.stride *= zoom;
        map.plus.stride *= zoom;
        run->kernels->rows->map(&map);
    }
}

/* Tasks that follow one another share their weights. */
static struct tile tile_of(const struct conv_job *job, int task, int member)
{
    int tiles = job->tiles_across * job->tiles_down, place = task % tiles, kind = task / tiles;
    struct tile tile = {
        .top = place / job->tiles_across * job->tile_height,
        .left = place % job->tiles_across * job->tile_width,
        .first_col = kind / job->corners * job->tile_cols,
        .corner = kind % job->corners,
        .member = member,
    };
    tile.height = MIN(job->tile_height, job->height - tile.top);
    tile.width = MIN(job->tile_width, job->width - tile.left);
    tile.cols = MIN(job->tile_cols, job->node->out.cols - tile.first_col);
    return tile;
}

/* The weights of the block after this product's, as runs of its own length. */
static int list_ahead(const struct product *product, const char *ahead[MAX_AHEAD])
{
    int64_t run_bytes = (int64_t)product->planes * product->tap_count * STEP_BYTES;
    int count = MIN(product->cols, MAX_AHEAD);
    for (int i = 0; i < count; i++)
        ahead[i] = product->right + i / PANEL_COLS * product->panel_bytes +
                   (PANEL_COLS + i % PANEL_COLS) * run_bytes;
    return count;
}

static void convolve_tile(const void *context, int task, int member)
{
    const struct conv_job *job = context;
    const struct run *run = job->run;
    struct tile tile = tile_of(job, task, member);
    int64_t taps[MAX_TAPS];
    for (int tap = 0; tap < job->taps; tap++)
        taps[tap] = tap_offset(job, tile.corner, tap);

    const char *ahead[MAX_AHEAD];
    int panel = tile.corner * job->panels + tile.first_col / PANEL_COLS;
    struct product product = {
        .left = workspace_at(run, member, job->left_at),
        .plane_bytes = job->plane_bytes,
        .taps = taps,
        .tap_count = job->taps,
        .right = scratch_at(run, job->node, job->right_at + panel * job->panel_bytes),
        .panel_bytes = job->panel_bytes,
        .sums = workspace_at(run, member, job->sums_at),
        .sum_stride = job->sum_stride,
        .rows = (tile.height - 1) * job->pitch + tile.width,
        .cols = round_up(tile.cols, TILE_COLS),
        .ahead = ahead,
    };
    int depth = step_depth(run->kernels->operand);
    for (int plane = 0; plane < job->planes; plane += job->block_planes) {
        product.planes = MIN(job->block_planes, job->planes - plane);
        product.ahead_count =
            plane + product.planes < job->planes ? list_ahead(&product, ahead) : 0;
        copy_tile(job, &tile, plane * depth,
                  MIN(product.planes * depth, job->channels - plane * depth));
        run->kernels->multiply(&product);
        product.right += (int64_t)product.planes * job->taps * PANEL_STEP_BYTES;
        product.accumulate = true;
    }
    finish(job, &tile, product.sums);
}

static struct needs conv_needs(const struct run *run, const struct node *node)
{
    return lay_out(run, node).needs;
}

static void conv_run(const struct run *run, const struct node *node)
{
    struct conv_job job = lay_out(run, node);
    vector_expand(job.conv->bias, scratch_at(run, node, job.bias_at));
    run_rows(run, pack_panels, &job, job.panels, PANEL_COLS * job.conv->kernel->cols);
    team_run(run->team, convolve_tile, &job,
             job.tiles_across * job.tiles_down * job.col_blocks * job.corners);
}

const struct cpu_op cpu_conv = { conv_needs, conv_run };
