/* Lines on standard error, for programs' main loops. Library code returns errors instead. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum log_level { LOG_LEVEL_INFO, LOG_LEVEL_WARNING, LOG_LEVEL_ERROR };

/* `source` starts each line and must outlive the log. With `json`, a line is one object. */
void log_open(const char *source, enum log_level lowest, bool json);

/* `job` is 0 for a line about no job. Users' text cannot break the line. Thread-safe. */
void log_line(enum log_level level, uint64_t job, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
