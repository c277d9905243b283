#pragma once

#include <time.h>

/* Milliseconds on the monotonic clock, which all processes of a host share. */
static inline double clock_ms(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}
