/* The measurements of `bulkhead bench`, taken as any client would see them. */
#pragma once

#include "client/cli/link.h"

enum { BENCH_STAGES = 3, BENCH_MOST_REPEATS = 200 };

struct bench_settings {
    struct bulkhead_request request; /* its prompt and seed are overwritten */
    uint64_t repeats, tokens;
    double peak_tflops; /* 0 takes the best rate in the profile */
    double started_ms;  /* when the server was started, or else the command */
};

/* What docs/cli.md describes as the output of `bench --json`. The caller owns *report,
 * after a failure too. */
enum status bench_measure(struct link *link, struct bench_settings *settings, json_t **report,
                          struct error *err);
