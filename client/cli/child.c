#include "client/cli/child.h"

#include <limits.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"

enum { STOP_MS = 15000, EXIT_CANNOT_RUN = 127 };

enum status child_program(const char *name, struct pool *pool, const char **path, struct error *err)
{
    char self[PATH_MAX] = "";

    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0)
        return fail(err, ST_IO, "cannot find this program's folder: /proc/self/exe: %m");
    *strrchr(self, '/') = '\0';
    if (!(*path = pool_printf(pool, "%s/%s", self, name)))
        return fail_no_memory(err);
    return access(*path, X_OK) == 0 ? ST_OK : fail(err, ST_IO, "cannot run %s: %m", *path);
}

enum status child_start(const char *const *argv, int output_fd, pid_t *pid, struct error *err)
{
    pid_t parent = getpid();

    signal(SIGCHLD, SIG_DFL); /* if it came to us ignored, no exit status could be had */
    pid_t child = fork();
    if (child < 0)
        return fail(err, ST_IO, "cannot start %s: %m", argv[0]);
    if (child == 0) {
        signal(SIGTERM, SIG_DFL);
        signal(SIGTTOU, SIG_IGN); /* its errors go to a terminal whose foreground it has left */
        setpgid(0, 0);
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        if (getppid() == parent && (output_fd < 0 || dup2(output_fd, STDOUT_FILENO) >= 0))
            execv(argv[0], (char *const *)argv);
        _exit(EXIT_CANNOT_RUN);
    }
    *pid = child;
    return ST_OK;
}

int child_stop(pid_t pid)
{
    double until_ms = clock_ms() + STOP_MS;
    int status = 0;

    kill(pid, SIGTERM);
    kill(pid, SIGCONT);
    while (waitpid(pid, &status, WNOHANG) == 0) {
        if (clock_ms() > until_ms)
            kill(pid, SIGKILL);
        usleep(1000);
    }
    return status;
}
