/* An input is a header, a NUL and the data. The header's length is filled in here, since few
 * mutations would keep it right. */
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const uint8_t *nul = memchr(data, 0, size);
    uint8_t *file = nul ? malloc(size + 7) : NULL;

    if (file) {
        uint64_t length = nul - data;

        memcpy(mempcpy(mempcpy(file, &length, 8), data, length), nul + 1, size - length - 1);
        fuzz_weight_file((struct bytes){ file, size + 7 });
    }
    free(file);
    fuzz_weight_file((struct bytes){ data, size });
    return 0;
}
