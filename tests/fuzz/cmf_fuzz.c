/* The seeds record no hash of the header or directory, so that mutations get past those checks. */
#include "tests/fuzz/harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct bytes contents = { data, size };

    if (!bytes_start_with(contents, "CMF"))
        return -1;
    fuzz_weight_file(contents);
    return 0;
}
