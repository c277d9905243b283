/* CSV as spreadsheets export it, a record at a time, so that a bad one costs only itself. */
#include <csv.h>
#include <string.h>

#include "base/size.h"
#include "client/batch/reader.h"

enum {
    MOST_TITLE_LINES = 100,
    MOST_RECORD_LINES = 200,
    NO_DELIMITER = 0x1f, /* a list of one column quotes no comma that is not its delimiter */
    NO_QUOTE = 0x1e,
};

struct record {
    struct pool pool;
    struct piece cells[ROW_MAX_CELLS];
    size_t count; /* up to the last cell that is not empty */
    size_t seen;
    bool ended, failed;
};

static void on_cell(void *text, size_t length, void *user)
{
    struct record *record = user;
    size_t index = record->seen++;
    char *copy = NULL;

    if (length)
        record->count = record->seen;
    if (index >= ROW_MAX_CELLS)
        return;
    if (length && (copy = pool_alloc(&record->pool, length, 1)))
        memcpy(copy, text, length);
    record->failed |= length && !copy;
    record->cells[index] = (struct piece){ copy, copy ? length : 0 };
}

static void on_end(int terminator, void *user)
{
    (void)terminator;
    ((struct record *)user)->ended = true;
}

enum quoting { QUOTES_STRICT, QUOTES_LOOSE, QUOTES_ARE_TEXT };

static bool parse_record(struct reader *reader, unsigned char delimiter, enum quoting quoting,
                         struct record *record)
{
    struct csv_parser parser;
    bool well_formed = true, strict = quoting == QUOTES_STRICT;

    record->count = record->seen = 0;
    record->ended = false;
    csv_init(&parser, CSV_REPALL_NL | (strict ? CSV_STRICT : 0));
    csv_set_delim(&parser, delimiter);
    csv_set_quote(&parser, quoting == QUOTES_ARE_TEXT ? NO_QUOTE : CSV_QUOTE);
    csv_set_blk_size(&parser, 64 * KIB);
    for (int lines = strict ? MOST_RECORD_LINES : 1;
         lines && well_formed && !record->ended && reader->at < reader->end; lines--) {
        struct piece line = reader_take_line(reader);
        well_formed =
            csv_parse(&parser, line.text, line.length, on_cell, on_end, record) == line.length &&
            csv_parse(&parser, "\n", 1, on_cell, on_end, record) == 1;
    }
    csv_free(&parser);
    return record->ended;
}

static bool quotes_are_paired(struct reader reader)
{
    struct piece line = reader_take_line(&reader);
    bool paired = true;

    for (size_t i = 0; i < line.length; i++)
        paired ^= line.text[i] == '"';
    return paired;
}

/* A line typed by hand, where a pair of quotes that encloses no cell belongs to the prompt. Between
 * commas, quotes still enclose a cell that holds a comma or no other quote. */
static bool parse_typed_record(struct reader *reader, unsigned char delimiter,
                               struct record *record)
{
    struct reader start = *reader;
    bool paired = quotes_are_paired(start);

    if (paired && (delimiter == '\t' || delimiter == NO_DELIMITER))
        return parse_record(reader, delimiter, QUOTES_ARE_TEXT, record);
    bool closed = parse_record(reader, delimiter, QUOTES_LOOSE, record);
    if (!paired)
        return closed;
    struct record loose = *record; /* its cells stay in the record's pool */
    parse_record(&start, delimiter, QUOTES_ARE_TEXT, record);
    for (size_t i = 0; closed && i < MIN(loose.seen, ROW_MAX_CELLS); i++) {
        struct piece cell = loose.cells[i];
        if (loose.seen != record->seen || !cell.length || !memchr(cell.text, '"', cell.length))
            record->cells[i] = cell;
    }
    record->count = closed ? loose.count : record->count;
    return true;
}

/* Only a record with faultless quotes may span lines. Else a quote that was left open would
 * swallow the rows after it. */
static enum status read_record(struct reader *reader, unsigned char delimiter,
                               struct record *record, struct error *err)
{
    struct reader start = *reader;

    if (!parse_record(reader, delimiter, QUOTES_STRICT, record)) {
        *reader = start;
        if (!parse_typed_record(reader, delimiter, record))
            return fail(err, ST_INVALID,
                        "a quote is opened and not closed; write \"\" for one "
                        "inside a quoted cell");
    }
    return record->failed ? fail_no_memory(err) : ST_OK;
}

/* The header, if the next record is one; out->count is 0 if not. */
static enum status try_header(struct reader *reader, unsigned char delimiter,
                              struct csv_header *out, struct error *err)
{
    struct record record = { 0 };
    enum status status = read_record(reader, delimiter, &record, err);
    bool has_prompt = false;

    out->count = status == ST_OK ? MIN(record.count, ROW_MAX_CELLS) : 0;
    out->delimiter = record.seen > 1 ? delimiter : NO_DELIMITER;
    for (size_t i = 0; i < out->count && status == ST_OK; i++) {
        if ((out->names[i] = cell_name(reader->pool, record.cells[i])))
            has_prompt |= strcmp(out->names[i], "prompt") == 0;
        else
            status = fail_no_memory(err);
    }
    pool_release(&record.pool);
    out->count = has_prompt ? out->count : 0;
    return status == ST_INVALID ? ST_OK : status;
}

/* A prompt may have the word "prompt" between two of its commas. */
static bool is_prose(struct piece line, const struct csv_header *header)
{
    size_t known = 0;

    for (size_t i = 0; i < header->count; i++)
        known += column_is_known(header->names[i]);
    return known < 2 && header->delimiter != '\t' &&
           memmem(line.text, line.length, (char[]){ (char)header->delimiter, ' ' }, 2);
}

/* Takes a line. If it is a header wider than *best, it replaces that, and *after follows it. */
static enum status try_line(struct reader *reader, bool may_be_prose, struct csv_header *best,
                            struct reader *after, struct error *err)
{
    struct reader start = *reader;
    struct piece line = reader_take_line(reader);
    struct csv_header header;

    for (const char *delimiter = ",;\t|"; *delimiter; delimiter++) {
        struct reader rest = start;
        TRY(try_header(&rest, *delimiter, &header, err));
        if (header.count > best->count && !(may_be_prose && is_prose(line, &header))) {
            *best = header;
            *after = rest;
        }
    }
    return ST_OK;
}

enum status csv_starts(const struct reader *reader, bool *out, struct error *err)
{
    struct reader line = *reader, after;
    struct csv_header header = { 0 };

    line.at += strspn(line.at, "\n");
    TRY(try_line(&line, true, &header, &after, err));
    *out = header.count > 1;
    return ST_OK;
}

/* A title may be the word "Prompts" too, so a lone cell gives way to a wider header below it. */
enum status csv_find_header(struct reader *reader, struct csv_header *out, struct error *err)
{
    struct reader line = *reader;

    out->count = 0;
    while (out->count < 2 && line.at < line.end && line.line <= MOST_TITLE_LINES)
        TRY(try_line(&line, out->count > 0, out, reader, err));
    if (out->count)
        return ST_OK;
    return fail(err, ST_INVALID,
                "its first %d lines have no header with a column \"prompt\"; add one, or for a "
                "prompt a line give --format lines",
                MOST_TITLE_LINES);
}

static enum status add_cells(const struct record *record, const struct csv_header *header,
                             struct pool *pool, struct draft_row *out, struct error *err)
{
    bool repeats_header = record->count == header->count; /* as in joined files */

    if (record->count > header->count)
        return fail(err, ST_INVALID,
                    "the row has %zu cells but the header has %zu; put quotes around a cell that "
                    "holds \"%c\"",
                    record->count, header->count, header->delimiter);
    for (size_t i = 0; repeats_header && i < record->count; i++) {
        const char *name = cell_name(pool, record->cells[i]);
        repeats_header = name && strcmp(name, header->names[i]) == 0;
    }
    for (size_t i = 0; !repeats_header && i < record->count; i++)
        TRY(draft_add(out, pool, header->names[i], record->cells[i], err));
    return ST_OK;
}

enum status csv_read_row(struct reader *reader, const struct csv_header *header,
                         struct draft_row *out, struct error *err)
{
    struct record record = { 0 };
    enum status status = read_record(reader, header->delimiter, &record, err);

    if (status == ST_OK)
        status = add_cells(&record, header, reader->pool, out, err);
    pool_release(&record.pool);
    return status;
}
