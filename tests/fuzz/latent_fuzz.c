#include <stdlib.h>

#include "client/cli/latent.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct latent latent;
    struct error err;

    if (latent_parse(data, size, &latent, &err) == ST_OK)
        free(latent.values);
    return 0;
}
