/* What the worker finds out for `bulkhead inspect` and `bulkhead doctor`, since only it can open
 * a model or the CUDA driver. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "worker/options.h"

/* The libraries and cards; NULL when memory runs out. */
json_t *report_survey(void);
