#include "base/log.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/text.h"

static const char *const level_names[] = { "info", "warning", "error" };
static const char *log_source = "bulkhead";
static enum log_level log_lowest;
static bool log_json;

void log_open(const char *source, enum log_level lowest, bool json)
{
    log_source = source;
    log_lowest = lowest;
    log_json = json;
}

static void write_json(enum log_level level, uint64_t job, const char *text)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    json_t *object = json_pack("{s:f, s:s, s:s, s:o*, s:s}", "time", now.tv_sec + now.tv_nsec / 1e9,
                               "level", level_names[level], "source", log_source, "job",
                               job ? json_integer((json_int_t)job) : NULL, "message", text);
    char *line = json_dumps(object, JSON_COMPACT | JSON_REAL_PRECISION(13));
    if (line)
        fprintf(stderr, "%s\n", line);
    free(line);
    json_decref(object);
}

void log_line(enum log_level level, uint64_t job, const char *format, ...)
{
    char text[2048];
    va_list args;

    if (level < log_lowest)
        return;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    text_make_printable(text);
    if (log_json)
        write_json(level, job, text);
    else if (job)
        fprintf(stderr, "%s: job %" PRIu64 ": %s\n", log_source, job, text);
    else
        fprintf(stderr, "%s: %s\n", log_source, text);
}
