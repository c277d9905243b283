#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

enum status fail(struct error *err, enum status status, const char *format, ...)
{
    char text[sizeof err->text];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    text_make_printable(text);
    memcpy(err->text, text, sizeof text);
    err->status = status;
    return status;
}

enum status fail_no_memory(struct error *err)
{
    return fail(err, ST_NO_MEMORY, "out of host memory");
}
