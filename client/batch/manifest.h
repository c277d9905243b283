/* An output folder's manifest.jsonl: a line for each picture saved, of which a file's last counts.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/error.h"

struct manifest {
    const char *folder;
    int fd;          /* locked, so that two runs cannot share the folder */
    json_t *by_file; /* name: [key, bytes] */
    json_t *by_key;  /* key: name */
};

/* Creates the folder. The caller closes *out, after a failure too. A line that a kill cut short is
 * passed over. */
enum status manifest_open(const char *folder, struct manifest *out, struct error *err);
void manifest_close(struct manifest *manifest);

/* The key that this file was made for, or NULL. */
const char *manifest_key_of(const struct manifest *manifest, const char *name);

/* The file made for this key, unless it has been made for another since; or NULL. */
const char *manifest_file_of(const struct manifest *manifest, const char *key);

/* Whether the file was made for this key and is still there, at the size it had. */
bool manifest_is_done(const struct manifest *manifest, const char *name, const char *key);

/* Record a file that has been saved. `report` gains the manifest's own fields. */
enum status manifest_add(struct manifest *manifest, const char *name, const char *key,
                         json_t *report, struct error *err);
