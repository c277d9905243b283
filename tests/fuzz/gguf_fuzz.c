#include "tests/fuzz/harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct bytes contents = { data, size };

    if (!bytes_start_with(contents, "GGUF"))
        return -1;
    fuzz_weight_file(contents);
    return 0;
}
