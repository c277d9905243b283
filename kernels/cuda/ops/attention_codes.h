/* The 8-bit operands of Hopper's attention. */
#pragma once

#include "kernels/cuda/device/tile_args.h"
#include "kernels/cuda/runtime/card.h"

uint64_t attention_codes_scratch_bytes(struct heads heads, int queries, int keys, bool fp8_values);

/* Of codes.v, for each head. */
uint64_t attention_value_rows(int size, uint64_t keys);

/* Fill args->codes, in `scratch`, for a kernel that takes `tile_keys` keys at a step. */
enum status attention_codes_launch(const struct launch *at, struct attention_args *args,
                                   CUdeviceptr scratch, int tile_keys, bool fp8_values,
                                   struct error *err);
