/* The published models' configs. They size the random models, and stand in for whatever a single
 * file's tensors cannot show. */
#pragma once

#include "worker/weights/package.h"

enum family { FAMILY_Z_IMAGE, FAMILY_LUMINA2, FAMILY_QWEN_IMAGE, FAMILY_COUNT };

struct published {
    const char *name;     /* "z-image" */
    const char *pipeline; /* "ZImagePipeline" */
    const char *architecture[COMPONENT_KINDS];
    const char *config[COMPONENT_KINDS], *scheduler; /* JSON */
};

extern const struct published published_models[FAMILY_COUNT];
extern const char published_flux2_vae[], published_qwen_image21_vae[];

/* The first family whose component of this kind has that architecture, or FAMILY_COUNT. */
enum family published_family(enum component_kind kind, const char *architecture);
