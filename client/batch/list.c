#include "client/batch/reader.h"

#include <ctype.h>
#include <fnmatch.h>
#include <iconv.h>
#include <stdio.h>
#include <string.h>

#include "base/size.h"
#include "base/text.h"
#include "client/lib/json.h"
#include "client/lib/request.h"

enum { LONGEST_NAME = 64 };

static const char byte_order_mark[] = "\xef\xbb\xbf", no_break_space[] = "\xc2\xa0";

enum list_format list_format_of(const char *path)
{
    if (fnmatch("*.@(csv|tsv)", path, FNM_EXTMATCH | FNM_CASEFOLD) == 0)
        return LIST_CSV;
    if (fnmatch("*.@(jsonl|ndjson|json)", path, FNM_EXTMATCH | FNM_CASEFOLD) == 0)
        return LIST_JSON_LINES;
    return LIST_LINES;
}

const char *row_value(const struct row *row, const char *name)
{
    for (size_t i = 0; i < row->cell_count; i++) {
        if (strcmp(row->cells[i].name, name) == 0)
            return row->cells[i].value;
    }
    return NULL;
}

struct piece reader_take_line(struct reader *reader)
{
    const char *start = reader->at, *end = memchr(start, '\n', reader->end - start);

    reader->at = end ? end + 1 : reader->end;
    reader->line++;
    return (struct piece){ start, (end ? end : reader->end) - start };
}

/* The length of the blank at the piece's start or end, or 0. Joined files have marks inside. */
static size_t blank_length(struct piece piece, bool at_end)
{
    static const char *const blanks[] = { " ", "\t", "\n", no_break_space, byte_order_mark };

    for (size_t i = 0; i < COUNT_OF(blanks); i++) {
        size_t length = strlen(blanks[i]);
        if (length <= piece.length &&
            !memcmp(piece.text + (at_end ? piece.length - length : 0), blanks[i], length))
            return length;
    }
    return 0;
}

struct piece piece_trimmed(struct piece piece)
{
    for (size_t length; (length = blank_length(piece, false)); piece.length -= length)
        piece.text += length;
    for (size_t length; (length = blank_length(piece, true));)
        piece.length -= length;
    return piece;
}

const char *cell_name(struct pool *pool, struct piece name)
{
    static const char *const spellings[][2] = {
        { "prompt", "prompt" },
        { "prompts", "prompt" },
        { "negative_prompt", "negative" },
        { "num_inference_steps", "steps" },
        { "guidance_scale", "guidance" },
        { "true_cfg_scale", "guidance" },
        { "loras", "lora" },
        { "file", "name" },
        { "filename", "name" },
        { "file_name", "name" },
        { "output", "name" },
    };
    char plain[LONGEST_NAME + 1] = "";

    name = piece_trimmed(name);
    for (size_t i = 0; i < MIN(name.length, LONGEST_NAME); i++) {
        unsigned char letter = name.text[i];
        plain[i] = (char)(letter == ' ' || letter == '-' ? '_' : tolower(letter));
    }
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        if (strcmp(plain, spellings[i][0]) == 0)
            return spellings[i][1];
    }
    return pool_printf(pool, "%s", plain);
}

enum status draft_add(struct draft_row *row, struct pool *pool, const char *name,
                      struct piece value, struct error *err)
{
    value = piece_trimmed(value);
    if (!value.length)
        return ST_OK;
    if (row->count == ROW_MAX_CELLS)
        return fail(err, ST_INVALID, "the row has more than %d values", ROW_MAX_CELLS);
    if (text_check(value.text, value.length, "the text", err) != ST_OK)
        return fail(err, ST_INVALID, "%s; save the file as UTF-8", err->text);
    const char *copy = pool_printf(pool, "%.*s", (int)value.length, value.text);
    row->cells[row->count++] = (struct cell){ name, copy };
    return name && copy ? ST_OK : fail_no_memory(err);
}

static enum status add_json_value(struct draft_row *row, struct pool *pool, const char *name,
                                  const json_t *value, struct error *err)
{
    char number[32] = "";
    const char *text = json_is_string(value) ? json_string_value(value) : number;

    if (json_is_integer(value))
        snprintf(number, sizeof number, "%lld", json_integer_value(value));
    else if (json_is_real(value))
        snprintf(number, sizeof number, "%.15g", json_real_value(value));
    else if (json_is_boolean(value))
        text = json_is_true(value) ? "true" : "false";
    else if (!json_is_string(value) && !json_is_null(value) && request_has_setting(name))
        return fail(err, ST_INVALID, "%s must be a string or a number", name);
    else if (!json_is_string(value) && !json_is_null(value))
        text = "{}"; /* the caller warns that it has no use for it */
    return draft_add(row, pool, name, (struct piece){ text, strlen(text) }, err);
}

/* Each is "NAME[:SCALE]", or as a manifest has it, an object with "name" and "scale". */
static enum status add_json_loras(struct draft_row *row, struct pool *pool, const json_t *loras,
                                  struct error *err)
{
    for (size_t i = 0; i < json_array_size(loras); i++) {
        json_t *lora = json_array_get(loras, i);
        const char *name;
        double scale = 1;

        if (json_unpack(lora, "{s:s, s?F}", "name", &name, "scale", &scale) != 0) {
            TRY(add_json_value(row, pool, "lora", lora, err));
            continue;
        }
        const char *text = pool_printf(pool, "%s:%.15g", name, scale);
        TRY(text ? draft_add(row, pool, "lora", (struct piece){ text, strlen(text) }, err)
                 : fail_no_memory(err));
    }
    return ST_OK;
}

static enum status add_json_fields(struct draft_row *row, struct pool *pool, json_t *object,
                                   struct error *err)
{
    const char *key;
    json_t *value;

    if (!json_is_object(object))
        return fail(err, ST_INVALID, "a line must be one JSON object, not an array");
    json_object_foreach (object, key, value) {
        const char *name = cell_name(pool, (struct piece){ key, strlen(key) });
        if (!name)
            return fail_no_memory(err);
        TRY(json_is_array(value) && strcmp(name, "lora") == 0
                ? add_json_loras(row, pool, value, err)
                : add_json_value(row, pool, name, value, err));
    }
    return row->count ? ST_OK : fail(err, ST_INVALID, "there is no prompt");
}

static enum status read_line(struct reader *reader, enum list_format format, struct draft_row *row,
                             struct error *err)
{
    struct piece line = piece_trimmed(reader_take_line(reader));
    json_t *object;

    if (format == LIST_LINES || !line.length)
        return draft_add(row, reader->pool, "prompt", line, err);
    if (line.length > 4 * MIB)
        return fail(err, ST_INVALID, "the line is longer than the limit of 4 MiB");
    TRY(json_from_text(line.text, line.length, &object, err));
    enum status status = add_json_fields(row, reader->pool, object, err);
    json_decref(object);
    return status;
}

static enum status from_utf16(struct pool *pool, struct piece *text, struct error *err)
{
    size_t in_left = text->length, room = text->length / 2 * 3, out_left = room;
    char *in = (char *)text->text, *converted = pool_alloc(pool, room + 1, 1), *out = converted;

    if (!converted)
        return fail_no_memory(err);
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (converter == (iconv_t)-1)
        return fail(err, ST_IO, "this system cannot read UTF-16; save the file as UTF-8");
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
    if (in_left)
        return fail(err, ST_INVALID, "it is not valid UTF-16 at byte %zu", text->length - in_left);
    *text = (struct piece){ converted, room - out_left };
    return ST_OK;
}

/* *lines is at least the number of lines that are not empty. */
static enum status open_reader(struct piece text, struct pool *pool, struct reader *out,
                               size_t *lines, struct error *err)
{
    if (text.length >= 2 &&
        (!memcmp(text.text, "\xff\xfe", 2) || !memcmp(text.text, "\xfe\xff", 2)))
        TRY(from_utf16(pool, &text, err));
    if (text.length >= 3 && !memcmp(text.text, byte_order_mark, 3))
        text = (struct piece){ text.text + 3, text.length - 3 };
    if (text.length && memchr(text.text, 0, MIN(text.length, 8)))
        return fail(err, ST_INVALID, "it is no text; export a spreadsheet as CSV in UTF-8");
    char *plain = pool_alloc(pool, text.length + 1, 1), *end = plain;
    if (!plain)
        return fail_no_memory(err);
    *lines = 1;
    for (size_t i = 0; i < text.length; i++) {
        if (text.text[i] == '\r' && i + 1 < text.length && text.text[i + 1] == '\n')
            continue;
        *end = (char)(text.text[i] == '\r' ? '\n' : text.text[i]);
        *lines += *end == '\n' && end > plain && end[-1] != '\n';
        end++;
    }
    *out = (struct reader){ plain, end, 1, pool };
    return ST_OK;
}

static enum status keep_row(const struct draft_row *draft, const char *problem, struct pool *pool,
                            struct row *out, struct error *err)
{
    if (problem)
        return (out->problem = pool_printf(pool, "%s", problem)) ? ST_OK : fail_no_memory(err);
    if (!(out->cells = pool_alloc(pool, draft->count, sizeof *out->cells)))
        return fail_no_memory(err);
    out->cell_count = draft->count;
    memcpy(out->cells, draft->cells, draft->count * sizeof *out->cells);
    return ST_OK;
}

enum status list_parse(const void *bytes, size_t length, enum list_format format, struct pool *pool,
                       struct list *out, struct error *err)
{
    struct csv_header header;
    struct reader reader = { 0 };
    struct draft_row draft;
    size_t lines = 0;

    *out = (struct list){ 0 };
    TRY(open_reader((struct piece){ bytes, length }, pool, &reader, &lines, err));
    if (format == LIST_JSON_LINES && reader.at[strspn(reader.at, " \t\n")] == '[')
        return fail(err, ST_INVALID,
                    "it is a JSON array, not an object a line; `jq -c '.[]'` converts it");
    if (format == LIST_CSV)
        TRY(csv_find_header(&reader, &header, err));
    if (!(out->rows = pool_alloc(pool, MIN(lines, LIST_MAX_ROWS), sizeof *out->rows)))
        return fail_no_memory(err);
    while (reader.at < reader.end) {
        size_t line = reader.line;
        if (strncmp(reader.at, "```", 3) == 0) { /* a list pasted from Markdown */
            reader_take_line(&reader);
            continue;
        }
        draft.count = 0;
        enum status status = format == LIST_CSV ? csv_read_row(&reader, &header, &draft, err)
                                                : read_line(&reader, format, &draft, err);
        if (status != ST_OK && status != ST_INVALID)
            return status;
        if (status == ST_OK && !draft.count)
            continue;
        if (out->count == LIST_MAX_ROWS)
            return fail(err, ST_INVALID, "it has more than the limit of %d rows", LIST_MAX_ROWS);
        out->rows[out->count].line = line;
        TRY(keep_row(&draft, status ? err->text : NULL, pool, &out->rows[out->count++], err));
    }
    return out->count ? ST_OK : fail(err, ST_INVALID, "it has no prompts");
}
