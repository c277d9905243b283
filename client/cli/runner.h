/* Many pictures through one link, with as many jobs open as keep its workers busy. */
#pragma once

#include "client/cli/link.h"

struct work {
    size_t count;
    bool patient; /* wait for room in a queue that others have filled, rather than fail */
    void *user;
    /* Picture `index`, valid until the next call; or NULL, to leave it out. It is asked for again
     * if the queue was full, and when a farm has its result. */
    const struct bulkhead_request *(*request)(void *user, size_t index);
    /* For a farm: what tells this picture from an equal request's. NULL if none are equal. */
    const char *(*key)(void *user, size_t index);
    /* Once for each picture, as it ends. `job` is NULL if it could not be submitted, and `error` is
     * NULL if all went well. A failure ends the run. */
    enum status (*finish)(void *user, size_t index, bulkhead_job *job, const bulkhead_error *error,
                          struct error *err);

    double left_ms; /* the runner's estimate, for finish() to read; 0 while it has none */
};

/* For runners: update left_ms as the `ended`th picture ends. *first_end_ms starts as 0. */
void work_estimate(struct work *work, size_t ended, double *first_end_ms);

/* Shows progress on a terminal. ST_CANCELLED after Ctrl-C. No job is left open. */
enum status run_work(struct link *link, struct work *work, struct error *err);
