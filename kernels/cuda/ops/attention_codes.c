#include "kernels/cuda/ops/attention_codes.h"

#include <stdio.h>

#include "base/size.h"

enum { FEWEST_TILE_KEYS = 16 };

static CUdeviceptr take(CUdeviceptr *next, uint64_t bytes)
{
    CUdeviceptr start = *next;

    *next += round_up(bytes, PLAN_ALIGN_BYTES);
    return start;
}

static struct tensor take_codes(CUdeviceptr *next, int heads, uint64_t rows)
{
    int stride = heads * CODE_ROW_BYTES;

    return (struct tensor){ take(next, rows * stride), stride, DT_I8 };
}

uint64_t attention_value_rows(int size, uint64_t keys)
{
    return ceil_div(keys, FP8_FLASH_KEYS) * (size + VALUE_EXTRA_ROWS);
}

static struct attention_codes lay_out(CUdeviceptr *next, struct heads heads, uint64_t queries,
                                      uint64_t keys, bool fp8_values)
{
    struct attention_codes codes;

    codes.q = take_codes(next, heads.query, queries);
    codes.k = take_codes(next, heads.kv, keys);
    codes.v =
        take_codes(next, 1, fp8_values ? heads.kv * attention_value_rows(heads.size, keys) : 0);
    codes.q_scales = take(next, heads.query * queries * sizeof(float[2]));
    codes.k_scales = take(next, heads.kv * ceil_div(keys, FEWEST_TILE_KEYS) * sizeof(float[2]));
    codes.centres = take(next, sizeof(float) * heads.kv * heads.size);
    return codes;
}

uint64_t attention_codes_scratch_bytes(struct heads heads, int queries, int keys, bool fp8_values)
{
    CUdeviceptr end = 0;

    lay_out(&end, heads, queries, keys, fp8_values);
    return end;
}

enum status attention_codes_launch(const struct launch *at, struct attention_args *args,
                                   CUdeviceptr scratch, int tile_keys, bool fp8_values,
                                   struct error *err)
{
    struct heads heads = { args->query_heads, args->kv_heads, args->size };
    char defines[32];
    struct kernel_call call = {
        .source = "attention_codes.cu",
        .defines = defines,
        .name = "centre_keys",
        .grid = { heads.kv },
        .block = { CODE_THREADS },
    };

    args->codes = lay_out(&scratch, heads, args->queries, args->keys, fp8_values);
    snprintf(defines, sizeof defines, "HEAD=%d KEYS=%d FP8=%d", heads.size, tile_keys, fp8_values);
    TRY(launch_kernel(at, &call, (void *[]){ args }, err));
    call.name = "round_heads";
    call.grid[0] = heads.query + (1 + fp8_values) * heads.kv;
    call.grid[1] = ceil_div(MAX(args->queries, args->keys), tile_keys);
    return launch_kernel(at, &call, (void *[]){ args }, err);
}
