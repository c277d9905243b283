/* A kernel's operand. Files named *.h in this folder are compiled both as C and by NVRTC. */
#pragma once

#include "base/dtype.h"

struct tensor {
    unsigned long long address; /* of the first element; 0 if absent */
    long long stride;           /* between rows, in elements */
    enum dtype dtype;
};
