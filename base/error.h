/* Errors are returned: a status that tells a program what to do, and a sentence for a person. */
#pragma once

#include <stdint.h>

enum status {
    ST_OK,
    ST_INVALID,     /* the input is wrong; nobody could do this */
    ST_UNSUPPORTED, /* this device or build cannot; another may */
    ST_NO_MEMORY,   /* on the device or the host; need_bytes tells how much would do, if known */
    ST_NO_DRIVER,
    ST_DEVICE_LOST, /* the process must end */
    ST_NON_FINITE,
    ST_NO_SHM,
    ST_BUSY,
    ST_GONE, /* the peer, segment or file is not there */
    ST_CANCELLED,
    ST_TIMEOUT,
    ST_IO,
};

struct error {
    enum status status;
    uint64_t need_bytes;
    char text[768]; /* valid UTF-8; names the cause; no newline or final full stop */
};

/* Fill `err` and return `status`. "%m" gives errno's text. Arguments may point into err->text,
 * so a caller adds context with fail(err, err->status, "%s: %s", path, err->text). */
enum status fail(struct error *err, enum status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

enum status fail_no_memory(struct error *err);

/* Return a failure to the caller. For functions that hold nothing at that point. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        enum status try_status = (call);                                                           \
        if (try_status != ST_OK)                                                                   \
            return try_status;                                                                     \
    } while (0)
