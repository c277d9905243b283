/* From a list's rows to the pictures that are still to be made, and their files. */
#pragma once

#include "client/batch/list.h"
#include "client/batch/manifest.h"
#include "client/lib/request.h"

/* What all rows share. */
struct batch_defaults {
    const struct bulkhead_request *request; /* from the flags, without images */
    const char *image, *mask;               /* paths, or NULL */
    const char *list_path;                  /* a row's paths start from its folder */
    const char *extension;                  /* "png" */
    const char *identity;                   /* the other flags that change a picture */
    bool adapters_are_files;                /* rather than names on a running server */
};

enum { KEY_BYTES = 33 };

struct task {
    const struct row *row;
    const char *problem; /* if not NULL, why there can be no picture */
    /* Stands for all that decides the picture, and not for the row's place in the list. */
    char key[KEY_BYTES];
    unsigned twin;    /* how many equal rows without a name come before it */
    const char *name; /* inside the folder */
    bool done;
};

/* One task for each row, in the pool. */
enum status tasks_plan(const struct list *list, const struct batch_defaults *defaults,
                       const struct manifest *manifest, struct pool *pool, struct task **out,
                       struct error *err);

/* The row's request, with its images read. The caller releases *out in any case. */
enum status task_request(const struct task *task, const struct batch_defaults *defaults,
                         struct bulkhead_request *out, struct error *err);

/* Make the folders above the task's file, through no link. */
enum status task_prepare_path(const struct task *task, const char *folder, char *path, size_t room,
                              struct error *err);
