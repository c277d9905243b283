/* What the readers of the three formats share. */
#pragma once

#include "client/batch/list.h"

enum { ROW_MAX_CELLS = 256 };

/* The text has only '\n' between lines, and a NUL after its end. */
struct reader {
    const char *at, *end;
    size_t line; /* of `at` */
    struct pool *pool;
};

struct piece {
    const char *text;
    size_t length;
};

/* A row being read. */
struct draft_row {
    struct cell cells[ROW_MAX_CELLS];
    size_t count;
};

/* Take the next line, without its '\n'. */
struct piece reader_take_line(struct reader *reader);

struct piece piece_trimmed(struct piece piece);

/* As struct cell has it. NULL if memory runs out. */
const char *cell_name(struct pool *pool, struct piece name);

/* A blank value adds nothing. `name` is from cell_name(). */
enum status draft_add(struct draft_row *row, struct pool *pool, const char *name,
                      struct piece value, struct error *err);

struct csv_header {
    unsigned char delimiter;
    const char *names[ROW_MAX_CELLS];
    size_t count;
};

/* Leaves the reader after the header: the first row that has a cell "prompt". */
enum status csv_find_header(struct reader *reader, struct csv_header *out, struct error *err);

/* Always advances. ST_INVALID for a bad row. */
enum status csv_read_row(struct reader *reader, const struct csv_header *header,
                         struct draft_row *out, struct error *err);
