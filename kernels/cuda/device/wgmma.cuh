/* Hopper's warpgroup products: 64 rows by N columns, 32 bytes deep. The instruction names each of
 * a thread's N / 2 sums, hence the macros. */
#pragma once

#include "kernels/cuda/device/mma.cuh"

/* An operand in shared memory, in rows of SWIZZLE bytes (64 or 128), swizzled as the copy engine
 * does. A transposed operand that is wider than a row continues `next_bytes` further on. */
template <int SWIZZLE> struct operand {
    u32 low;

    METHOD operand(u32 address, u32 next_bytes = 16)
    {
        low = (address & 0x3ffff) >> 4 | next_bytes >> 4 << 16;
    }

    /* The descriptor of the part that starts `bytes` in. */
    METHOD u64 at(u32 bytes) const
    {
        constexpr u64 HIGH = 8 * SWIZZLE >> 4 | (SWIZZLE == 128 ? 1u : 2u) << 30;
        return HIGH << 32 | low + (bytes >> 4);
    }
};

/* Before products that use registers which other instructions have touched. */
DEVICE void wgmma_begin()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> DEVICE void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving work on a register across this point, such as a wait. */
DEVICE void pin(float &value)
{
    asm volatile("" : "+f"(value)::"memory");
}

DEVICE void pin(u32 &value)
{
    asm volatile("" : "+r"(value)::"memory");
}

template <class Item, int COUNT> DEVICE void pin(Item (&items)[COUNT])
{
    UNROLL
    for (int i = 0; i < COUNT; i++)
        pin(items[i]);
}

/* clang-format off */
#define SUMS_AT(as, i) as(sums[i]), as(sums[i + 1]), as(sums[i + 2]), as(sums[i + 3]), \
    as(sums[i + 4]), as(sums[i + 5]), as(sums[i + 6]), as(sums[i + 7])
#define SUMS_16(as) SUMS_AT(as, 0)
#define SUMS_32(as) SUMS_16(as), SUMS_AT(as, 8)
#define SUMS_48(as) SUMS_32(as), SUMS_AT(as, 16)
#define SUMS_64(as) SUMS_48(as), SUMS_AT(as, 24)
#define SUMS_80(as) SUMS_64(as), SUMS_AT(as, 32)
#define SUMS_96(as) SUMS_80(as), SUMS_AT(as, 40)
#define SUMS_112(as) SUMS_96(as), SUMS_AT(as, 48)
#define SUMS_128(as) SUMS_112(as), SUMS_AT(as, 56)
#define SUMS_144(as) SUMS_128(as), SUMS_AT(as, 64)
#define SUMS_160(as) SUMS_144(as), SUMS_AT(as, 72)
#define SUMS_176(as) SUMS_160(as), SUMS_AT(as, 80)
#define SUMS_192(as) SUMS_176(as), SUMS_AT(as, 88)
#define SUMS_208(as) SUMS_192(as), SUMS_AT(as, 96)
#define SUMS_224(as) SUMS_208(as), SUMS_AT(as, 104)
#define SUMS_240(as) SUMS_224(as), SUMS_AT(as, 112)
#define SUMS_256(as) SUMS_240(as), SUMS_AT(as, 120)

#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_144 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_160 NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_176 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_192 NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_208 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_224 NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_240 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_256 NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define WGMMA_TEXT(N, kind, add, operands) \
    "{ .reg .pred add; setp.ne.u32 add, %" #add ", 0;" \
    "wgmma.mma_async.sync.aligned.m64n" #N kind " {" NAMES_##N "}, " operands "; }"

/* sums = left * right + (add ? sums : 0). A to F number the operands that follow the sums.
 * wgmma_gather takes `right` as [depth][columns], and the others as [columns][depth]. The sums of
 * wgmma_int8 are signed. */
#define DEFINE_WGMMA(N, A, B, C, D, E, F) \
    DEVICE void wgmma_bf16(float (&sums)[N / 2], u64 left, u64 right, u32 add) \
    { \
        asm volatile(WGMMA_TEXT(N, "k16.f32.bf16.bf16", A, "%" #B ", %" #C ", add, 1, 1, 0, 0") \
                     : SUMS_##N("+f") : "r"(add), "l"(left), "l"(right)); \
    } \
    DEVICE void wgmma_fp8(float (&sums)[N / 2], u64 left, u64 right, u32 add) \
    { \
        asm volatile(WGMMA_TEXT(N, "k32.f32.e4m3.e4m3", A, "%" #B ", %" #C ", add, 1, 1") \
                     : SUMS_##N("+f") : "r"(add), "l"(left), "l"(right)); \
    } \
    DEVICE void wgmma_int8(u32 (&sums)[N / 2], u64 left, u64 right, u32 add) \
    { \
        asm volatile(WGMMA_TEXT(N, "k32.s32.s8.s8", A, "%" #B ", %" #C ", add") \
                     : SUMS_##N("+r") : "r"(add), "l"(left), "l"(right)); \
    } \
    DEVICE void wgmma_gather(float (&sums)[N / 2], const u32 (&left)[4], u64 right, u32 add) \
    { \
        asm volatile(WGMMA_TEXT(N, "k16.f32.bf16.bf16", A, \
                                "{%" #B ", %" #C ", %" #D ", %" #E "}, %" #F ", add, 1, 1, 1") \
                     : SUMS_##N("+f") : "r"(add), "r"(left[0]), "r"(left[1]), "r"(left[2]), \
                       "r"(left[3]), "l"(right)); \
    }

DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21)
DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37)
DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45)
DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53)
DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69)
DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93)
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133)

/* Sets sums that wgmma_int8 goes on with to the bits of an e4m3 product. PTX keeps products of one
 * shape in order, and the two have one. */
DEVICE void wgmma_fp8_bits(u32 (&sums)[64], u64 left, u64 right)
{
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" NAMES_128 "}, "
                 "%64, %65, 0, 1, 1;" : SUMS_128("=r") : "l"(left), "l"(right));
}

/* An e4m3 product of eight more columns than N, with `left` in registers and `right` as
 * [columns][depth]. Unless it GOES_ON it reads no sums, which then need no registers before it. */
#define FP8_GATHER(N, WIDER, as, MORE_NAMES, A, B, C, D, E, F) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #WIDER "k32.f32.e4m3.e4m3 " \
                 "{" NAMES_##N MORE_NAMES "}, {%" #B ", %" #C ", %" #D ", %" #E "}, %" #F \
                 ", %" #A ", 1, 1;" \
                 : SUMS_##N(as), as(sums[N / 2]), as(sums[N / 2 + 1]), as(sums[N / 2 + 2]), \
                   as(sums[N / 2 + 3]) \
                 : "n"((int)GOES_ON), "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), \
                   "l"(right))
#define DEFINE_FP8_GATHER(N, WIDER, ...) \
    template <bool GOES_ON> \
    DEVICE void wgmma_fp8_gather(float (&sums)[WIDER / 2], const u32 (&left)[4], u64 right) \
    { \
        if constexpr (GOES_ON) \
            FP8_GATHER(N, WIDER, "+f", __VA_ARGS__); \
        else \
            FP8_GATHER(N, WIDER, "=f", __VA_ARGS__); \
    }

DEFINE_FP8_GATHER(64, 72, ", %32, %33, %34, %35", 36, 37, 38, 39, 40, 41)
DEFINE_FP8_GATHER(96, 104, ", %48, %49, %50, %51", 52, 53, 54, 55, 56, 57)
DEFINE_FP8_GATHER(128, 136, ", %64, %65, %66, %67", 68, 69, 70, 71, 72, 73)
/* clang-format on */
