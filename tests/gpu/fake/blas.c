/* cuBLASLt's products of bf16, with a transposed A and perhaps a bias. It offers no others. */
#pragma GCC visibility push(default)
#pragma GCC diagnostic ignored "-Wunused-parameter"

#include <cublasLt.h>
#include <stdlib.h>

#include "base/half.h"
#include "tests/gpu/fake/card.h"

/* NOLINTBEGIN(bugprone-macro-parentheses, readability-inconsistent-declaration-parameter-name) */

struct layout {
    cudaDataType type;
    int64_t rows, cols, stride;
};

struct product {
    struct layout a, out;
    int64_t b_stride;
    const uint16_t *a_values, *b_values;
    const void *bias;
    void *out_values;
};

static void multiply(const void *work)
{
    const struct product *p = work;

    for (int64_t col = 0; col < p->out.cols; col++) {
        for (int64_t row = 0; row < p->out.rows; row++) {
            int64_t at = col * p->out.stride + row;
            float sum = 0;
            for (int64_t k = 0; k < p->a.rows; k++)
                sum += bf16_to_float(p->a_values[row * p->a.stride + k]) *
                       bf16_to_float(p->b_values[col * p->b_stride + k]);
            if (p->out.type == CUDA_R_32F)
                ((float *)p->out_values)[at] = sum + (p->bias ? ((const float *)p->bias)[row] : 0);
            else
                ((uint16_t *)p->out_values)[at] = bf16_from_float(
                    sum + (p->bias ? bf16_to_float(((const uint16_t *)p->bias)[row]) : 0));
        }
    }
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t op, const void *alpha,
                              const void *a, cublasLtMatrixLayout_t a_layout, const void *b,
                              cublasLtMatrixLayout_t b_layout, const void *beta, const void *c,
                              cublasLtMatrixLayout_t c_layout, void *out,
                              cublasLtMatrixLayout_t out_layout, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspace_bytes, cudaStream_t stream)
{
    struct product product = { *(struct layout *)a_layout,
                               *(struct layout *)out_layout,
                               ((struct layout *)b_layout)->stride,
                               a,
                               b,
                               *(void **)op,
                               out };

    fake_enqueue(multiply, &product, sizeof product);
    return CUBLAS_STATUS_SUCCESS;
}

static void *new_descriptor(struct layout layout)
{
    struct layout *made = calloc(1, sizeof *made);

    if (!made)
        abort();
    if (layout.rows)
        *made = layout;
    return made;
}

size_t cublasLtGetVersion(void)
{
    return 130000;
}

const char *cublasLtGetStatusString(cublasStatus_t status)
{
    return "fake failure";
}

#define SURE(name, parameters, effect)                                                             \
    cublasStatus_t name parameters                                                                 \
    {                                                                                              \
        (void)(effect);                                                                            \
        return CUBLAS_STATUS_SUCCESS;                                                              \
    }

/* clang-format off */
SURE(cublasLtCreate, (cublasLtHandle_t *handle), *handle = new_descriptor((struct layout){ 0 }))
SURE(cublasLtDestroy, (cublasLtHandle_t handle), free(handle))
/* An op's descriptor is the address of its bias. */
SURE(cublasLtMatmulDescCreate,
     (cublasLtMatmulDesc_t *op, cublasComputeType_t compute, cudaDataType_t scale),
     *op = new_descriptor((struct layout){ 0 }))
SURE(cublasLtMatmulDescDestroy, (cublasLtMatmulDesc_t op), free(op))
SURE(cublasLtMatmulDescSetAttribute,
     (cublasLtMatmulDesc_t op, cublasLtMatmulDescAttributes_t which, const void *value, size_t size),
     which == CUBLASLT_MATMUL_DESC_BIAS_POINTER && memcpy(op, value, size))
SURE(cublasLtMatrixLayoutCreate,
     (cublasLtMatrixLayout_t *layout, cudaDataType type, uint64_t rows, uint64_t cols, int64_t stride),
     *layout = new_descriptor((struct layout){ type, rows, cols, stride }))
SURE(cublasLtMatrixLayoutDestroy, (cublasLtMatrixLayout_t layout), free(layout))
SURE(cublasLtMatmulPreferenceCreate, (cublasLtMatmulPreference_t *preference), *preference = NULL)
SURE(cublasLtMatmulPreferenceDestroy, (cublasLtMatmulPreference_t preference), 0)
SURE(cublasLtMatmulPreferenceSetAttribute,
     (cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t which,
      const void *value, size_t size), 0)
SURE(cublasLtMatmulAlgoGetHeuristic,
     (cublasLtHandle_t handle, cublasLtMatmulDesc_t op, cublasLtMatrixLayout_t a,
      cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t out,
      cublasLtMatmulPreference_t preference, int wanted, cublasLtMatmulHeuristicResult_t offers[],
      int *count), *count = ((struct layout *)a)->type == CUDA_R_16BF)
/* clang-format on */

/* NOLINTEND(bugprone-macro-parentheses, readability-inconsistent-declaration-parameter-name) */
