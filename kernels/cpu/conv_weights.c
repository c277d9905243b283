/* A stored kernel, as the right operands of its convolution's products. */
#include "kernels/cpu/conv.h"

/* Along one axis, whether tap `fine` of 3 falls on pixel `coarse` of the 2 that `corner` sees. */
static bool falls_on(int corner, int fine, int coarse)
{
    return (corner + fine + 1) / 2 - corner == coarse;
}

/* How much of the stored kernel's tap `fine` goes into this tap of a corner's or phase's kernel. */
static float share_of(const struct conv_job *job, int kind, int tap, int fine)
{
    static const float winograd[PHASES][3] = {
        { 1, 0, 0 }, { 0.5f, 0.5f, 0.5f }, { 0.5f, -0.5f, 0.5f }, { 0, 0, 1 }
    };
    if (job->paired)
        return fine / 3 == tap ? winograd[kind][fine % 3] : 0;
    return falls_on(kind / 2, fine / 3, tap / 2) && falls_on(kind % 2, fine % 3, tap % 2);
}

/* One tap of some channels, as [depth][PANEL_COLS]. `stored` has a row of taps for each channel. */
static struct grid tap_of(const struct conv_job *job, struct grid stored, int depth, int kind,
                          int tap, int member)
{
    if (!job->folded && !job->paired)
        return grid_at(stored, 0, tap * PANEL_COLS);
    struct grid sum = grid_of(workspace_at(job->run, member, job->sum_at), PANEL_COLS);
    struct map map = { .out = sum, .rows = depth, .cols = PANEL_COLS, .scaled = true };
    for (int fine = 0; fine < MAX_TAPS; fine++) {
        map.factor = share_of(job, kind, tap, fine);
        if (map.factor != 0) {
            map.x = grid_at(stored, 0, fine * PANEL_COLS);
            job->run->kernels->rows->map(&map);
            map.plus = sum;
        }
    }
    return sum;
}

/* A corner's panel has its steps in the order of use: by block, phase, plane and tap. */
static void pack_corner(const struct conv_job *job, struct grid stored, int corner, char *to,
                        int member)
{
    const struct cpu_kernels *kernels = job->run->kernels;
    int step = step_depth(kernels->operand), block = job->block_planes * step;
    for (int first = 0; first < job->channels; first += block) {
        int end = MIN(first + block, job->channels);
        for (int phase = 0; phase < job->phases; phase++) {
            for (int channel = first; channel < end; channel += step) {
                int depth = MIN(step, end - channel);
                for (int tap = 0; tap < job->taps; tap++, to += PANEL_STEP_BYTES) {
                    struct grid from = tap_of(job, grid_at(stored, channel, 0), depth,
                                              job->paired ? phase : corner, tap, member);
                    kernels->rows->pack_right_lines(to, kernels->operand, from, depth, PANEL_COLS);
                }
            }
        }
    }
}

static void pack_panel(const struct conv_job *job, int panel, int member)
{
    const struct run *run = job->run;
    const struct weight *kernel = job->conv->kernel;
    int count = MAX(0, MIN(PANEL_COLS, kernel->rows - panel * PANEL_COLS));
    float *dense = workspace_at(run, member, job->dense_at);
    float *lines = workspace_at(run, member, job->lines_at); /* [channel][tap][PANEL_COLS] */
    weight_expand(run, kernel, (int64_t)panel * PANEL_COLS, count, dense);
    run->kernels->rows->pack_right((char *)lines, DT_F32, grid_of(dense, kernel->cols), count,
                                   kernel->cols);
    struct grid stored = grid_of(lines, (int64_t)kernel->side * kernel->side * PANEL_COLS);
    for (int corner = 0; corner < job->corners; corner++) {
        uint64_t offset = job->right_at + (corner * job->panels + panel) * job->panel_bytes;
        pack_corner(job, stored, corner, scratch_at(run, job->node, offset), member);
    }
}

static void pack_panels(const void *job, int first, int count, int member)
{
    for (int panel = first; panel < first + count; panel++)
        pack_panel(job, panel, member);
}

void conv_pack_weights(const struct conv_job *job)
{
    run_rows(job->run, pack_panels, job, job->panels, PANEL_COLS * job->conv->kernel->cols);
}
