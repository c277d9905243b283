/* OP_ATTENTION. Keys and values are packed once, in blocks. A task takes some queries of one head
 * through the blocks with a running softmax, so that no more than a strip of scores ever exists. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/run.h"

enum {
    BLOCK_BYTES = 128 << 10,
    MIN_BLOCK_KEYS = 128,
    MAX_BLOCK_KEYS = 512,
    MAX_TASK_ROWS = 384,
    TASK_PRODUCTS = 1 << 21
};

struct attention_job {
    const struct run *run;
    const struct node *node;
    struct heads heads;
    struct {
        int first, rows, first_block, first_task;
    } sequence[2];
    int steps, padded_size; /* a head, as depth and as columns */
    int block_keys, blocks; /* of one kv head, in both sequences */
    int task_rows, tasks;   /* of one query head, likewise */
    int strip_rows;
    int64_t key_bytes, block_bytes, value_panel_bytes, query_plane_bytes, score_stride;
    struct needs needs;
    uint64_t queries_at, scores_at, weights_at, mixed_at, peaks_at, totals_at; /* in a workspace */
};

static struct attention_job lay_out(const struct run *run, const struct node *node)
{
    const struct cpu_kernels *kernels = run->kernels;
    const struct attention *how = &node->as.attention;
    int rows = node->out.rows, split = how->split ? how->split : rows;
    int bytes = element_bytes(kernels->operand);
    struct attention_job job = {
        .run = run,
        .node = node,
        .heads = how->heads,
        .sequence = { { .rows = split }, { .first = split, .rows = rows - split } },
        .steps = ceil_div(how->heads.size, step_depth(kernels->operand)),
        .padded_size = round_up(how->heads.size, TILE_COLS),
        .strip_rows = round_up(24, kernels->tile_rows),
    };
    /* The blocks shape the rounding, so only the head's size may choose them. */
    job.block_keys = MAX_BLOCK_KEYS;
    while (job.block_keys > MIN_BLOCK_KEYS &&
           job.block_keys * job.padded_size * bytes > BLOCK_BYTES)
        job.block_keys /= 2;
    job.block_keys = MIN(job.block_keys, (int)round_up(MAX(split, rows - split), TILE_COLS));

    uint64_t parts = ceil_div(rows, MAX_TASK_ROWS);
    parts = ceil_div(round_up(parts * job.heads.query, run->threads), job.heads.query);
    uint64_t worthwhile = ceil_div(TASK_PRODUCTS, (uint64_t)split * job.padded_size);
    job.task_rows =
        round_up(MIN(MAX_TASK_ROWS, MAX(ceil_div(rows, parts), worthwhile)), job.strip_rows);
    for (int i = 0; i < 2; i++) {
        job.sequence[i].first_block = job.blocks;
        job.sequence[i].first_task = job.tasks;
        job.blocks += ceil_div(job.sequence[i].rows, job.block_keys);
        job.tasks += ceil_div(job.sequence[i].rows, job.task_rows);
    }
    job.key_bytes = (int64_t)job.block_keys * job.steps * STEP_BYTES;
    job.value_panel_bytes = (int64_t)job.block_keys * PANEL_COLS * bytes;
    job.block_bytes = job.key_bytes + job.padded_size / PANEL_COLS * job.value_panel_bytes;
    job.query_plane_bytes = plane_bytes_for(kernels, job.task_rows);
    job.score_stride = job.block_keys + PANEL_COLS;

    uint64_t *workspace = &job.needs.workspace_bytes;
    job.needs.scratch_bytes = (uint64_t)job.heads.kv * job.blocks * job.block_bytes;
    job.queries_at = reserve(workspace, job.steps * job.query_plane_bytes);
    job.scores_at = reserve(workspace, job.strip_rows * job.score_stride * sizeof(float));
    job.weights_at = reserve(workspace, (uint64_t)job.strip_rows * job.block_keys * bytes);
    job.mixed_at = reserve(workspace, (uint64_t)job.task_rows * job.padded_size * sizeof(float));
    job.peaks_at = reserve(workspace, job.task_rows * sizeof(float));
    job.totals_at = reserve(workspace, job.task_rows * sizeof(float));
    return job;
}

static char *packed_block(const struct attention_job *job, int kv_head, int block)
{
    return scratch_at(job->run, job->node, (kv_head * job->blocks + block) * job->block_bytes);
}

static void pack_block(const struct attention_job *job, int kv_head, int block)
{
    const struct cpu_kernels *kernels = job->run->kernels;
    struct heads heads = job->heads;
    int which = block >= job->sequence[1].first_block;
    int first = (block - job->sequence[which].first_block) * job->block_keys;
    int count = MIN(job->block_keys, job->sequence[which].rows - first);
    struct grid keys =
        grid_at(val_grid(job->run, job->node->in[0]), job->sequence[which].first + first,
                (int64_t)(heads.query + kv_head) * heads.size);
    struct grid values = grid_at(keys, 0, (int64_t)heads.kv * heads.size);

    char *to = packed_block(job, kv_head, block);
    for (int key = 0; key < (int)round_up(count, TILE_COLS); key += PANEL_COLS)
        kernels->rows->pack_right(to + (int64_t)key * job->steps * STEP_BYTES, kernels->operand,
                                  grid_at(keys, key, 0), MIN(PANEL_COLS, count - key), heads.size);
    to += job->key_bytes;
    for (int col = 0; col < job->padded_size; col += PANEL_COLS, to += job->value_panel_bytes)
        kernels->rows->pack_right_lines(to, kernels->operand, grid_at(values, 0, col), count,
                                        MIN(PANEL_COLS, heads.size - col));
}

static void pack_blocks(const void *context, int first, int count, int member)
{
    (void)member;
    const struct attention_job *job = context;
    for (int i = first; i < first + count; i++)
        pack_block(job, i % job->heads.kv, i / job->heads.kv);
}

/* A strip of a task's queries, from `row` on, meets a block of keys. */
struct meeting {
    int member, row, rows;
    const char *block;
    int present, visible; /* as in struct softmax */
};

static void attend_strip(const struct attention_job *job, const struct meeting *m)
{
    const struct run *run = job->run;
    const struct cpu_kernels *kernels = run->kernels;
    int seen = MIN(m->present, m->visible + m->rows - 1);
    if (seen <= 0)
        return;
    struct softmax softmax = {
        .scores = workspace_at(run, m->member, job->scores_at),
        .score_stride = job->score_stride,
        .rows = m->rows,
        .keys = round_up(seen, TILE_COLS),
        .present = m->present,
        .visible = m->visible,
        .scale = job->node->as.attention.scale,
        .softcap = job->node->as.attention.softcap,
        .peaks = (float *)workspace_at(run, m->member, job->peaks_at) + m->row,
        .totals = (float *)workspace_at(run, m->member, job->totals_at) + m->row,
        .mixed = (float *)workspace_at(run, m->member, job->mixed_at) + m->row * job->padded_size,
        .mixed_cols = job->padded_size,
        .weights = workspace_at(run, m->member, job->weights_at),
        .plane_bytes = (int64_t)job->strip_rows * STEP_BYTES,
        .operand = kernels->operand,
    };
    struct product product = {
        .left = workspace_at(run, m->member, job->queries_at + (uint64_t)m->row * STEP_BYTES),
        .plane_bytes = job->query_plane_bytes,
        .planes = job->steps,
        .taps = single_tap,
        .tap_count = 1,
        .right = m->block,
        .panel_bytes = (int64_t)job->steps * PANEL_STEP_BYTES,
        .sums = softmax.scores,
        .sum_stride = job->score_stride,
        .rows = m->rows,
        .cols = softmax.keys,
    };
    kernels->multiply(&product);
    kernels->rows->softmax(&softmax);

    product.left = softmax.weights;
    product.plane_bytes = softmax.plane_bytes;
    product.planes = ceil_div(seen, step_depth(kernels->operand));
    product.right = m->block + job->key_bytes;
    product.panel_bytes = job->value_panel_bytes;
    product.sums = softmax.mixed;
    product.sum_stride = product.cols = job->padded_size;
    product.accumulate = true;
    kernels->multiply(&product);
}

static void attend(const void *context, int task, int member)
{
    const struct attention_job *job = context;
    const struct run *run = job->run;
    struct heads heads = job->heads;
    int head = task / job->tasks, which = task % job->tasks >= job->sequence[1].first_task;
    int length = job->sequence[which].rows;
    int first = (task % job->tasks - job->sequence[which].first_task) * job->task_rows;
    int rows = MIN(job->task_rows, length - first);
    int64_t top = job->sequence[which].first + first, col = (int64_t)head * heads.size;

    float *mixed = workspace_at(run, member, job->mixed_at);
    float *peaks = workspace_at(run, member, job->peaks_at);
    float *totals = workspace_at(run, member, job->totals_at);
    memset(mixed, 0, round_up(rows, job->strip_rows) * job->padded_size * sizeof *mixed);
    for (int row = 0; row < rows; row++) {
        peaks[row] = -INFINITY;
        totals[row] = 0;
    }
    run->kernels->rows->pack_left(
        workspace_at(run, member, job->queries_at), job->query_plane_bytes, run->kernels->operand,
        grid_at(val_grid(run, job->node->in[0]), top, col), rows, heads.size);

    struct meeting m = { .member = member };
    m.block = packed_block(job, head / (heads.query / heads.kv), job->sequence[which].first_block);
    for (int key = 0; key < length; key += job->block_keys, m.block += job->block_bytes) {
        m.present = MIN(job->block_keys, length - key);
        for (m.row = 0; m.row < rows; m.row += job->strip_rows) {
            m.rows = MIN(job->strip_rows, rows - m.row);
            m.visible = job->node->as.attention.causal ? first + m.row + 1 - key : m.present;
            attend_strip(job, &m);
        }
    }

    struct grid out = grid_at(val_grid(run, job->node->out), top, col);
    for (int row = 0; row < rows; row++)
        run->kernels->rows->map(
            &(struct map){ grid_at(out, row, 0), grid_of(mixed + row * job->padded_size, 0), 1,
                           heads.size, .scaled = true, .factor = 1 / totals[row] });
}

static struct needs attention_needs(const struct run *run, const struct node *node)
{
    return lay_out(run, node).needs;
}

static void attention_run(const struct run *run, const struct node *node)
{
    struct attention_job job = lay_out(run, node);
    run_rows(run, pack_blocks, &job, job.heads.kv * job.blocks,
             (int64_t)2 * job.block_keys * job.padded_size);
    team_run(run->team, attend, &job, job.heads.query * job.tasks);
}

const struct cpu_op cpu_attention = { attention_needs, attention_run };
