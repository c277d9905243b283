#include "client/batch/manifest.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/image/file.h"
#include "client/lib/json.h"

enum { MANIFEST_VERSION = 1 };

#define MANIFEST_NAME "manifest.jsonl"

static enum status read_entry(struct manifest *manifest, json_t *entry, struct error *err)
{
    const char *name, *key;
    json_int_t bytes;

    if (json_integer_value(json_object_get(entry, "version")) > MANIFEST_VERSION)
        return fail(err, ST_INVALID, "%s/" MANIFEST_NAME " is from a newer version of Bulkhead",
                    manifest->folder);
    if (json_unpack(entry, "{s:s, s:s, s:I}", "file", &name, "key", &key, "bytes", &bytes) != 0)
        return ST_OK;
    if (json_object_set_new(manifest->by_file, name, json_pack("[sI]", key, bytes)) != 0 ||
        json_object_set_new(manifest->by_key, key, json_string(name)) != 0)
        return fail_no_memory(err);
    return ST_OK;
}

static enum status read_entries(struct manifest *manifest, const char *path, struct error *err)
{
    FILE *file = fopen(path, "re");
    enum status status = ST_OK;
    bool ends_whole = true;
    char *line = NULL;
    size_t room = 0;

    if (!file)
        return fail(err, ST_IO, "cannot read %s: %m", path);
    for (ssize_t length; status == ST_OK && (length = getline(&line, &room, file)) > 0;) {
        json_t *entry;
        ends_whole = line[length - 1] == '\n';
        if (json_from_text(line, length, &entry, err) == ST_OK) {
            status = read_entry(manifest, entry, err);
            json_decref(entry);
        }
    }
    if (status == ST_OK && (ferror(file) || (!ends_whole && write(manifest->fd, "\n", 1) != 1)))
        status = fail(err, ST_IO, "cannot use %s: %m", path);
    free(line);
    fclose(file);
    return status;
}

enum status manifest_open(const char *folder, struct manifest *out, struct error *err)
{
    char path[PATH_MAX];

    *out = (struct manifest){ folder, -1, json_object(), json_object() };
    if (!out->by_file || !out->by_key)
        return fail_no_memory(err);
    TRY(folder_create(folder, err));
    snprintf(path, sizeof path, "%s/" MANIFEST_NAME, folder);
    TRY(file_check_writable(path, err));
    out->fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (out->fd < 0)
        return fail(err, ST_IO, "cannot write %s: %m", path);
    if (flock(out->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return fail(err, ST_BUSY, "another batch is writing to %s", folder);
    return read_entries(out, path, err);
}

void manifest_close(struct manifest *manifest)
{
    if (manifest->folder && manifest->fd >= 0)
        close(manifest->fd);
    json_decref(manifest->by_file);
    json_decref(manifest->by_key);
}

const char *manifest_key_of(const struct manifest *manifest, const char *name)
{
    return json_string_value(json_array_get(json_object_get(manifest->by_file, name), 0));
}

const char *manifest_file_of(const struct manifest *manifest, const char *key)
{
    const char *name = json_string_value(json_object_get(manifest->by_key, key));

    return name && strcmp(manifest_key_of(manifest, name), key) == 0 ? name : NULL;
}

/* -1 if there is no such file. */
static json_int_t size_of(const struct manifest *manifest, const char *name)
{
    char path[PATH_MAX];
    struct stat about;

    snprintf(path, sizeof path, "%s/%s", manifest->folder, name);
    return stat(path, &about) == 0 ? about.st_size : -1;
}

bool manifest_is_done(const struct manifest *manifest, const char *name, const char *key)
{
    const char *made_for = manifest_key_of(manifest, name);
    json_int_t bytes =
        json_integer_value(json_array_get(json_object_get(manifest->by_file, name), 1));

    return made_for && strcmp(made_for, key) == 0 && bytes > 0 && bytes == size_of(manifest, name);
}

enum status manifest_add(struct manifest *manifest, const char *name, const char *key,
                         json_t *report, struct error *err)
{
    json_t *own = json_pack("{s:i, s:s, s:s, s:I}", "version", MANIFEST_VERSION, "file", name,
                            "key", key, "bytes", size_of(manifest, name));
    char *line = json_object_update_new(report, own) ? NULL : json_to_line(json_incref(report));

    if (!line)
        return fail_no_memory(err);
    bool written = dprintf(manifest->fd, "%s\n", line) > 0;
    free(line);
    return written ? ST_OK
                   : fail(err, ST_IO, "cannot write %s/" MANIFEST_NAME ": %m", manifest->folder);
}
