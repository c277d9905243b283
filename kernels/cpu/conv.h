/* How one OP_CONV2D is laid out. conv.c describes the method. */
#pragma once

#include "kernels/cpu/run.h"

struct conv_job {
    const struct run *run;
    const struct node *node;
    const struct conv *conv;
    int channels, planes, block_planes; /* of the input */
    int height, width;                  /* of what the tiles cover: the input if `folded` */
    bool folded;                        /* an upsampling, as four small kernels */
    bool paired, copy_per_tap;
    int corners, phases, taps, border;
    int tile_height, tile_width, tile_cols; /* columns are channels of the result */
    int pitch;                              /* pixels, or pairs, in a line of a copy */
    int tiles_across, tiles_down, col_blocks, panels;
    int64_t copy_bytes, plane_bytes, panel_bytes, sum_stride;
    int64_t phase_bytes, phase_rows; /* of the left operand, and of the sums */
    struct needs needs;
    uint64_t right_at, bias_at;                                     /* in scratch */
    uint64_t left_at, sums_at, line_at, dense_at, lines_at, sum_at; /* in a workspace */
};

/* Make the right operands in scratch: `panels` for each corner. */
void conv_pack_weights(const struct conv_job *job);
