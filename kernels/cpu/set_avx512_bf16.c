#include "kernels/cpu/simd_set.h"

const struct row_kernels cpu_avx512_bf16_rows = SIMD_ROW_KERNELS;
const struct cpu_kernels cpu_avx512_bf16 = SIMD_SET("AVX512-BF16", DT_BF16, cpu_avx512_bf16_rows);
