/* bulkhead-worker: one stage of one model on one device. */
#include <malloc.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/size.h"
#include "worker/report.h"
#include "worker/sandbox.h"

/* A supervisor restarts a worker that broke down, but reports one that was given bad input. */
enum { EXIT_BROKE_DOWN = 1, EXIT_BAD_INPUT = 2 };

static enum status print_json(json_t *report, struct error *err)
{
    bool printed = json_dumpf(report, stdout, JSON_INDENT(2)) == 0 && puts("") >= 0;

    json_decref(report);
    return printed ? ST_OK : fail(err, ST_IO, "cannot write the report");
}

static enum status serve(struct options *options, struct package *package, struct error *err)
{
    struct stage *stage;

    TRY(stage_open(options->stage, package, &stage, err));
    /* A call's arrays then reuse the last call's pages, which saves milliseconds of faults. */
    mallopt(M_MMAP_THRESHOLD, 16 * MIB);
    mallopt(M_TRIM_THRESHOLD, 32 * MIB);
    enum status status = loop_run(stage, &options->loop, err);
    stage->close(stage);
    return status;
}

static enum status run(struct options *options, struct error *err)
{
    struct package *package;

    if (options->mode == MODE_HELP)
        return fputs(options_help, stdout) >= 0 ? ST_OK : fail(err, ST_IO, "cannot write: %m");
    if (options->mode == MODE_SURVEY)
        return print_json(report_survey(), err);

    /* Before any stranger's file is read, and before there is a second thread. */
    if (sandbox_enter(err) != ST_OK)
        log_line(LOG_LEVEL_WARNING, 0, "running unconfined: %s", err->text);
    TRY(package_open(&options->source, &package, err));
    enum status status = serve(options, package, err);
    package_close(package);
    return status;
}

int main(int argc, char **argv)
{
    struct pool pool = { 0 };
    struct options options;
    struct error err = { 0 };
    enum status status = options_parse(argc, argv, &pool, &options, &err);

    log_open("bulkhead-worker", LOG_LEVEL_INFO, options.log_json);
    if (status == ST_OK)
        status = run(&options, &err);
    pool_release(&pool);
    if (status == ST_OK)
        return EXIT_SUCCESS;
    log_line(LOG_LEVEL_ERROR, 0, "%s", err.text);
    /* The CUDA libraries' exit handlers could hang on a lost device. */
    if (status == ST_DEVICE_LOST)
        _exit(EXIT_BROKE_DOWN);
    return status == ST_NO_MEMORY ? EXIT_BROKE_DOWN : EXIT_BAD_INPUT;
}
