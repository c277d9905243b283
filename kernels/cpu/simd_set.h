/* Initialisers of a kernel set, for the instructions that the including file is compiled with. */
#pragma once

#include "kernels/cpu/simd_product.h"
#include "kernels/cpu/simd_rows.h"

#define SIMD_ROW_KERNELS                                                                           \
    {                                                                                              \
        .map = simd_map, .moments = simd_moments, .column_moments = simd_column_moments,           \
        .rotate = simd_rotate, .softmax = simd_softmax, .split_phases = simd_split_phases,         \
        .join_phases = simd_join_phases, .pack_left = simd_pack_left,                              \
        .pack_right = simd_pack_right, .pack_right_lines = simd_pack_right_lines,                  \
    }

#define SIMD_SET(set_name, operand_dtype, row_kernels)                                             \
    {                                                                                              \
        .name = (set_name), .operand = (operand_dtype), .rows = &(row_kernels),                    \
        .multiply = simd_multiply, .tile_rows = TILE_ROWS, .block_steps = 16, .block_rows = 576,   \
        .block_cols = LANES == 16 ? 256 : 192,                                                     \
    }
