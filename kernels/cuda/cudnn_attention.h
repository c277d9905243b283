/* cuDNN's attention, for cards on which it beats our portable kernel and we have no other. */
#pragma once

#include "kernels/cuda/card.h"
#include "kernels/cuda/device/tile_args.h"

/* Attend over one sequence of bf16 with 16-byte aligned rows, without a mask or a cap.
 * ST_UNSUPPORTED, having launched nothing, where cuDNN is missing or has no kernel for it. */
enum status cudnn_attend(const struct launch *at, const struct attention_args *args,
                         struct error *err);
