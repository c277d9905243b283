/* Tensor-core primitives of sm_80 and later. Shared memory goes by 32-bit addresses.
 *
 * Sums are laid out as mma.sync and wgmma both leave them. Of a warp's 16 rows and each block b of
 * 8 columns, a lane holds sums[4b + 2h + e] at row lane / 4 + 8h, column 8b + 2 (lane % 4) + e. */
#pragma once

#include "kernels/cuda/device/common.cuh"
#include "kernels/cuda/device/tile_args.h"

#define METHOD __device__ __forceinline__

DEVICE u32 shared_base()
{
    extern __shared__ __align__(1024) u8 dynamic_shared[];
    return __cvta_generic_to_shared(dynamic_shared);
}

DEVICE int lane_index()
{
    return threadIdx.x % 32;
}

/* The shuffle tells the compiler that the whole warp has one value. */
DEVICE int warp_index()
{
    return __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
}

DEVICE int tiles_of(int count, int tile)
{
    return (count + tile - 1) / tile;
}

/* Start to fill 16 bytes with `bytes` from global memory and then zeros. */
DEVICE void copy_async(u32 to, u64 from, int bytes)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
}

DEVICE void copy_commit()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Until the whole block's copies have arrived, but for the last PENDING commits. */
template <int PENDING> DEVICE void copy_wait_block()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
    __syncthreads();
}

/* Four 8x8 matrices of bf16. Lane 8i + r gives the address of row r of matrix i. */
DEVICE void load_matrices(u32 (&to)[4], u32 row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row));
}

DEVICE void load_matrices_transposed(u32 (&to)[4], u32 row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row));
}

/* The row, and the 16-byte chunk of it, that this lane names to load a 16x16 operand: the left
 * one, or a right one that is stored [depth][columns] and loaded transposed. */
DEVICE int left_row()
{
    return lane_index() % 16;
}

DEVICE int left_chunk()
{
    return lane_index() / 16;
}

/* Likewise for a right operand that is stored [columns][depth]. */
DEVICE int right_row()
{
    return lane_index() % 8 + lane_index() / 16 * 8;
}

DEVICE int right_chunk()
{
    return lane_index() / 8 % 2;
}

/* Eight sums, which are 16 columns, += left * right. */
DEVICE void multiply_16x16(float *sums, const u32 (&left)[4], const u32 (&right)[4])
{
    UNROLL
    for (int b = 0; b < 2; b++)
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, "
            "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sums[4 * b]), "+f"(sums[4 * b + 1]), "+f"(sums[4 * b + 2]), "+f"(sums[4 * b + 3])
            : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[2 * b]),
              "r"(right[2 * b + 1]));
}

/* Eight sums, rounded, as the left operand of another product. */
DEVICE void sums_to_left(u32 (&left)[4], const float *sums)
{
    UNROLL
    for (int i = 0; i < 4; i++)
        left[i] = bf16_pair(sums[2 * i], sums[2 * i + 1]);
}
