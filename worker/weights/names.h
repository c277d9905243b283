/* The names that other programs give to tensors, turned into diffusers' and transformers'. */
#pragma once

#include "worker/weights/component.h"

/* Rename the component's tensors, split fused projections into views of their rows, and undo
 * what llama.cpp's converter does to values. */
enum status names_translate(struct component *component, const struct weight_file *file,
                            struct error *err);

/* The DiT family that has these tensors, under either kind of names. */
enum family names_dit_family(const struct tensor_list *tensors);

/* Rename one tensor of a DiT in place, given with dots or, as adapters do, underscores between
 * its words. A fused projection comes out as "to_qkv". */
void names_translate_dit(enum family family, char name[TENSOR_MAX_NAME]);
