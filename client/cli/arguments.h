/* A command's line, read against its table of options. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "base/error.h"
#include "base/pool.h"

struct option {
    const char *name;  /* "--size"; NULL ends a table */
    const char *value; /* as the help names it; NULL for a switch */
    const char *help;
};

struct arguments;

struct command {
    const char *name;
    const char *operand; /* its one operand's name, or NULL if it has none */
    const char *summary, *details;
    const struct option *options[5];
    bool serves; /* takes the flags of a private server as well */
    /* The caller prints err->text, unless it is empty because all has been said. */
    enum status (*run)(const struct arguments *arguments, struct error *err);
};

struct given {
    const char *name, *value; /* a switch's value is "" */
    bool for_server;          /* found in serve's table alone */
};

struct arguments {
    const char *operand;
    struct given *given; /* in the order typed */
    size_t count;
    bool help;
    struct pool *pool; /* lasts until the program ends */
};

/* `words` follow the command's name. "-o" stands for "--output" and "-h" for "--help". */
enum status arguments_read(const struct command *command, int count, char **words,
                           struct pool *pool, struct arguments *out, struct error *err);

/* The last value given, or NULL. */
const char *argument(const struct arguments *arguments, const char *name);

/* Leaves *value as it is if the option was not given. */
enum status argument_number(const struct arguments *arguments, const char *name, uint64_t least,
                            uint64_t most, uint64_t *value, struct error *err);

void command_print_help(const struct command *command, FILE *out);
