#include "kernels/cpu/simd_set.h"

static const struct row_kernels rows = SIMD_ROW_KERNELS;
const struct cpu_kernels cpu_portable = SIMD_SET("portable", DT_F32, rows);
