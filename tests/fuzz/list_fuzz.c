/* A batch's list, read as each format, and its cells read as settings. */
#include "client/batch/list.h"
#include "client/lib/request.h"

static void apply(const struct row *row)
{
    struct bulkhead_request request;
    struct error err;

    request_init(&request);
    for (size_t i = 0; i < row->cell_count; i++)
        request_set(&request, row->cells[i].name, row->cells[i].value, &err);
    request_check(&request, &err);
    request_release(&request);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    for (enum list_format format = LIST_LINES; format <= LIST_ANY; format++) {
        struct pool pool = { 0 };
        struct list list;
        struct error err;

        if (list_parse(data, size, format, NULL, &pool, &list, &err) == ST_OK) {
            for (size_t i = 0; i < list.count; i++)
                apply(&list.rows[i]);
        }
        pool_release(&pool);
    }
    return 0;
}
