#include "kernels/cpu/simd_set.h"

static const struct row_kernels rows = SIMD_ROW_KERNELS;
const struct cpu_kernels cpu_avx512 = SIMD_SET("AVX-512", DT_F32, rows);
