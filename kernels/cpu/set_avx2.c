#include "kernels/cpu/simd_set.h"

static const struct row_kernels rows = SIMD_ROW_KERNELS;
const struct cpu_kernels cpu_avx2 = SIMD_SET("AVX2", DT_F32, rows);
