#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <utf8proc.h>

enum status text_check(const void *bytes, size_t length, const char *what, struct error *err)
{
    const uint8_t *text = bytes;

    for (size_t at = 0; at < length;) {
        utf8proc_int32_t point;
        utf8proc_ssize_t used = utf8proc_iterate(text + at, length - at, &point);
        if (used < 0)
            return fail(err, ST_INVALID, "%s is not valid UTF-8: byte 0x%02X at offset %zu", what,
                        text[at], at);
        if (point == 0)
            return fail(err, ST_INVALID, "%s holds a NUL at offset %zu", what, at);
        at += used;
    }
    return ST_OK;
}

void text_make_printable(char *text)
{
    for (char *end = text + strlen(text); text < end;) {
        utf8proc_int32_t point;
        utf8proc_ssize_t used = utf8proc_iterate((const uint8_t *)text, end - text, &point);
        if (used < 0 || utf8proc_category(point) == UTF8PROC_CATEGORY_CC)
            *text++ = '?';
        else
            text += used;
    }
}

bool text_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool text_ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}

void text_write_hex(const unsigned char *bytes, size_t length, char *hex)
{
    *hex = '\0';
    for (size_t i = 0; i < length; i++)
        snprintf(hex + 2 * i, 3, "%02x", bytes[i]);
}

const char *text_expand_home(struct pool *pool, const char *path)
{
    const char *home = getenv("HOME");

    return home && text_starts_with(path, "~/") ? pool_printf(pool, "%s%s", home, path + 1) : path;
}

bool text_to_u64(const char *text, uint64_t *value)
{
    char *end;

    errno = 0;
    *value = strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && !*end && !errno;
}

bool text_to_double(const char *text, double *value)
{
    char *end;

    *value = strtod(text, &end);
    return end != text && !*end && isfinite(*value);
}

bool text_to_bytes(const char *text, uint64_t *bytes)
{
    static const char units[] = "KMGT";
    char *end;
    double count = strtod(text, &end);

    if (!isdigit((unsigned char)*text))
        return false;
    end += *end == ' ';
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        count = ldexp(count, 10 * (int)(unit - units + 1));
        end += 1 + (strcasecmp(end + 1, "iB") == 0);
    }
    if ((*end && strcasecmp(end, "B") != 0) || !(count < 0x1p63))
        return false;
    *bytes = (uint64_t)count;
    return true;
}

bool text_to_pair(const char *text, const char *separators, uint32_t pair[2])
{
    char *end;
    uint64_t first = strtoull(text, &end, 10), second;

    if (!isdigit((unsigned char)*text) || !*end || !strchr(separators, *end) ||
        !text_to_u64(end + 1, &second) || first > UINT32_MAX || second > UINT32_MAX)
        return false;
    pair[0] = (uint32_t)first;
    pair[1] = (uint32_t)second;
    return true;
}
