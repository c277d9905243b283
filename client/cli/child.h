/* The programs that commands start: a private server, or one worker. */
#pragma once

#include <sys/types.h>

#include "base/error.h"
#include "base/pool.h"

/* The path of a program that lies beside this one. */
enum status child_program(const char *name, struct pool *pool, const char **path,
                          struct error *err);

/* Start argv[0] in a process group of its own, so that Ctrl-C reaches this process alone; it gets
 * SIGTERM when this process ends. `output_fd` is its standard output, or -1 to share ours. From the
 * main thread only. */
enum status child_start(const char *const *argv, int output_fd, pid_t *pid, struct error *err);

/* Send SIGTERM, and SIGKILL if that is not enough. Returns the status as waitpid() gives it. */
int child_stop(pid_t pid);
