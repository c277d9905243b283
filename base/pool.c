#include "base/pool.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/size.h"

struct pool_block {
    struct pool_block *older;
    max_align_t bytes[];
};

static void *add_block(struct pool *pool, uint64_t room_bytes, bool zeroed)
{
    uint64_t bytes = size_add(room_bytes, sizeof(struct pool_block));

    if (bytes > PTRDIFF_MAX)
        return NULL;
    struct pool_block *block = zeroed ? calloc(1, bytes) : malloc(bytes);
    if (!block)
        return NULL;
    block->older = pool->newest;
    pool->newest = block;
    return block->bytes;
}

void *pool_alloc(struct pool *pool, size_t count, size_t item_bytes)
{
    return add_block(pool, size_mul(count, item_bytes), true);
}

void *pool_alloc_unset(struct pool *pool, size_t count, size_t item_bytes)
{
    return add_block(pool, size_mul(count, item_bytes), false);
}

char *pool_printf(struct pool *pool, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    int length = vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *text = length < 0 ? NULL : pool_alloc(pool, (size_t)length + 1, 1);
    if (!text)
        return NULL;
    va_start(args, format);
    vsnprintf(text, (size_t)length + 1, format, args);
    va_end(args);
    return text;
}

void pool_release(struct pool *pool)
{
    while (pool->newest) {
        struct pool_block *block = pool->newest;
        pool->newest = block->older;
        free(block);
    }
}
