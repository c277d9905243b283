/* Many allocations that end together. A zeroed pool is empty. */
#pragma once

#include <stddef.h>

struct pool {
    struct pool_block *newest;
};

/* Zeroed room for `count` items, aligned like malloc's; NULL when memory runs out. */
void *pool_alloc(struct pool *pool, size_t count, size_t item_bytes);
/* Likewise but not zeroed, for a large array that is written whole. */
void *pool_alloc_unset(struct pool *pool, size_t count, size_t item_bytes);
char *pool_printf(struct pool *pool, const char *format, ...) __attribute__((format(printf, 2, 3)));
void pool_release(struct pool *pool);
