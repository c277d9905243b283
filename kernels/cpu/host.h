/* What this process may use of the machine, within its control groups' limits. */
#pragma once

#include <stdint.h>

/* `root` stands before /proc and /sys; it is "" but in tests. */
int host_threads(const char *root);

/* What could be taken without swapping or being killed; UINT64_MAX if that is unknown. */
uint64_t host_available_bytes(const char *root);
