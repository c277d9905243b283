/* Arithmetic on sizes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/param.h> /* MIN, MAX */

#define COUNT_OF(array) (sizeof(array) / sizeof(array)[0])
#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

static inline uint64_t ceil_div(uint64_t n, uint64_t unit)
{
    return n / unit + (n % unit != 0);
}

static inline uint64_t round_up(uint64_t n, uint64_t unit)
{
    return ceil_div(n, unit) * unit;
}

/* For sizes from outside: these stick at UINT64_MAX, which then fails any comparison with a
 * limit or a file's length. */
static inline uint64_t size_mul(uint64_t a, uint64_t b)
{
    uint64_t product;
    return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

static inline uint64_t size_add(uint64_t a, uint64_t b)
{
    uint64_t sum;
    return __builtin_add_overflow(a, b, &sum) ? UINT64_MAX : sum;
}

/* For messages: a need rounds up and an allowance down, so the two never look equal. */
static inline unsigned long mib_up(uint64_t bytes)
{
    return ceil_div(bytes, MIB);
}

static inline unsigned long mib_down(uint64_t bytes)
{
    return bytes / MIB;
}
