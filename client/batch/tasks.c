#include "client/batch/tasks.h"

#include <ctype.h>
#include <limits.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <utf8proc.h>

#include "base/size.h"
#include "base/text.h"
#include "client/lib/internal.h"
#include "client/lib/json.h"

enum { SLUG_BYTES = 40 };

static bool is_among(const char *name, const char *const *names)
{
    while (*names && strcmp(*names, name) != 0)
        names++;
    return *names != NULL;
}

/* Undo what spreadsheets do to numbers: a decimal comma, and ".0" after a whole seed. */
static const char *plain_value(const struct cell *cell, char plain[32])
{
    static const char *const reals[] = { "guidance",          "shift",          "strength",
                                         "cfg_normalization", "cfg_truncation", NULL };
    size_t digits = strspn(cell->value, "0123456789");

    if (snprintf(plain, 32, "%s", cell->value) >= 32)
        return cell->value;
    if (plain[digits] == ',' && is_among(cell->name, reals))
        plain[digits] = '.';
    /* Past 15 digits, such a seed has been through a double and lost some. */
    if (strcmp(cell->name, "seed") == 0 && digits <= 15 && strcmp(plain + digits, ".0") == 0)
        plain[digits] = '\0';
    return plain;
}

static enum status check_one_size(const struct row *row, struct error *err)
{
    const char *size = row_value(row, "size");
    struct bulkhead_request whole, sides;

    if (!size)
        return ST_OK;
    request_init(&whole);
    TRY(request_set(&whole, "size", size, err));
    sides = whole;
    for (const char *const *side = (const char *[]){ "width", "height", NULL }; *side; side++) {
        if (row_value(row, *side))
            TRY(request_set(&sides, *side, row_value(row, *side), err));
    }
    if (sides.sampling.width != whole.sampling.width ||
        sides.sampling.height != whole.sampling.height)
        return fail(err, ST_INVALID, "size is %s, but width or height says otherwise", size);
    return ST_OK;
}

static enum status row_settings(const struct row *row, const struct batch_defaults *defaults,
                                struct bulkhead_request *out, struct error *err)
{
    char plain[32];

    TRY(request_copy_settings(defaults->request, out, err));
    for (const struct cell *cell = row->cells; cell < row->cells + row->cell_count; cell++) {
        if (column_is_known(cell->name) && strcmp(cell->name, "lora") != 0 &&
            strcmp(row_value(row, cell->name), cell->value) != 0)
            return fail(err, ST_INVALID, "%s is given twice", cell->name);
        if (request_has_setting(cell->name))
            TRY(request_set(out, cell->name, plain_value(cell, plain), err));
    }
    TRY(check_one_size(row, err));
    return out->prompt ? ST_OK : fail(err, ST_INVALID, "there is no prompt");
}

/* A cell's path starts from the list's folder, the home folder or the root. */
static void cell_path(const char *value, const struct batch_defaults *defaults, char path[PATH_MAX])
{
    const char *slash = strrchr(defaults->list_path, '/');
    struct pool pool = { 0 };
    const char *expanded = text_expand_home(&pool, value);

    value = expanded ? expanded : value;
    snprintf(path, PATH_MAX, "%.*s%s",
             *value != '/' && slash ? (int)(slash - defaults->list_path + 1) : 0,
             defaults->list_path, value);
    pool_release(&pool);
}

/* Of the row's "image" or "mask"; "" if it has none. */
static void input_path(const struct row *row, const char *input,
                       const struct batch_defaults *defaults, char path[PATH_MAX])
{
    const char *own = row_value(row, input);
    const char *shared = strcmp(input, "mask") == 0 ? defaults->mask : defaults->image;

    if (own)
        cell_path(own, defaults, path);
    else
        snprintf(path, PATH_MAX, "%s", shared ? shared : "");
}

/* A row's adapter that is no such file stays as written, for the server to find. */
static enum status locate_adapters(const struct batch_defaults *defaults,
                                   struct bulkhead_request *request, struct error *err)
{
    char path[PATH_MAX];
    struct stat about;

    for (size_t i = defaults->request->adapter_count; i < request->adapter_count; i++) {
        cell_path(request->adapters[i].name, defaults, path);
        if (stat(path, &about) != 0 || !S_ISREG(about.st_mode))
            continue;
        TRY(text_check(path, strlen(path), "a LoRA's path", err));
        free(request->adapters[i].name);
        if (!(request->adapters[i].name = strdup(path)))
            return fail_no_memory(err);
    }
    return ST_OK;
}

enum status task_request(const struct task *task, const struct batch_defaults *defaults,
                         struct bulkhead_request *out, struct error *err)
{
    char path[PATH_MAX];

    TRY(row_settings(task->row, defaults, out, err));
    if (out->sampling.optional_seed_case && !row_value(task->row, "seed"))
        out->sampling.seed += task->twin;
    if (defaults->adapters_are_files)
        TRY(locate_adapters(defaults, out, err));
    input_path(task->row, "image", defaults, path);
    if (*path)
        TRY(image_read(path, &out->image, err));
    else if (!row_value(task->row, "strength")) /* --strength is for the rows with an image */
        out->sampling.optional_strength_case = 0;
    input_path(task->row, "mask", defaults, path);
    if (*path)
        TRY(image_read(path, &out->mask, err));
    return request_check(out, err);
}

struct planner {
    const struct batch_defaults *defaults;
    const struct manifest *manifest;
    struct pool *pool;
    json_t *digests; /* an input's path: its digest */
    json_t *twins;   /* a key: the rows seen with it */
    json_t *taken;   /* a name: the line that has it */
};

static void digest_of(const void *bytes, size_t length, char hex[KEY_BYTES])
{
    unsigned char sum[SHA256_DIGEST_LENGTH];

    SHA256(bytes, length, sum);
    text_write_hex(sum, (KEY_BYTES - 1) / 2, hex);
}

static enum status add_input(struct planner *planner, const struct row *row, const char *input,
                             json_t *facts, struct error *err)
{
    char path[PATH_MAX], hex[KEY_BYTES];
    struct bytes file;

    input_path(row, input, planner->defaults, path);
    if (*path && !json_object_get(planner->digests, path)) {
        if (file_read(path, IMAGE_MAX_FILE_BYTES, &file, err) != ST_OK)
            return ST_INVALID;
        digest_of(file.data, file.length, hex);
        free(file.data);
        json_object_set_new_nocheck(planner->digests, path, json_string(hex));
    }
    if (*path && json_object_set(facts, input, json_object_get(planner->digests, path)) != 0)
        return fail_no_memory(err);
    return ST_OK;
}

/* Fields with no value are left out, so that a setting added later changes no key. */
static enum status key_of(struct planner *planner, struct task *task,
                          const struct bulkhead_request *request, json_t *facts, struct error *err)
{
    const char *name = row_value(task->row, "name");

    TRY(add_input(planner, task->row, "image", facts, err));
    TRY(add_input(planner, task->row, "mask", facts, err));
    char *text = json_to_line(json_pack("[O, s?, s?]", facts, request->model, name));
    char *whole = NULL;
    if (!text || asprintf(&whole, "%s %s", text, planner->defaults->identity) < 0) {
        free(text);
        return fail_no_memory(err);
    }
    digest_of(whole, strlen(whole), task->key);
    free(text);
    free(whole);

    task->twin = name ? 0 : json_integer_value(json_object_get(planner->twins, task->key));
    if (json_object_set_new(planner->twins, task->key, json_integer(task->twin + 1)) != 0)
        return fail_no_memory(err);
    if (task->twin) {
        char numbered[KEY_BYTES + 16];
        digest_of(numbered, snprintf(numbered, sizeof numbered, "%s %u", task->key, task->twin),
                  task->key);
    }
    return ST_OK;
}

static enum status take_name(struct planner *planner, struct task *task, const char *name,
                             struct error *err)
{
    const json_t *other = name ? json_object_get(planner->taken, name) : NULL;

    if (other)
        return fail(err, ST_INVALID, "the name %s is taken by line %lld", name,
                    json_integer_value(other));
    if (!name ||
        json_object_set_new(planner->taken, name, json_integer((json_int_t)task->row->line)) != 0)
        return fail_no_memory(err);
    task->name = name;
    task->done = manifest_is_done(planner->manifest, name, task->key);
    return ST_OK;
}

static enum status take_own_name(struct planner *planner, struct task *task, const char *name,
                                 struct error *err)
{
    enum image_format format;

    while (name[0] == '.' && name[1] == '/')
        name += 2;
    if (!path_stays_inside(name))
        return fail(err, ST_INVALID,
                    "the name \"%.100s\" must stay inside the folder: relative, with / between "
                    "its parts, no \"..\" and no control character",
                    name);
    if (image_format_of(name, &format, err) != ST_OK)
        name = pool_printf(planner->pool, "%s.%s", name, planner->defaults->extension);
    return take_name(planner, task, name, err);
}

static enum status identify(struct planner *planner, struct task *task, struct error *err)
{
    const char *name = row_value(task->row, "name");
    struct bulkhead_request request;
    json_t *facts = NULL;

    if (task->row->problem)
        return fail(err, ST_INVALID, "%s", task->row->problem);
    enum status status = row_settings(task->row, planner->defaults, &request, err);
    if (status == ST_OK && !(facts = request_report(&request, &request.sampling)))
        status = fail_no_memory(err);
    if (status == ST_OK)
        status = key_of(planner, task, &request, facts, err);
    json_decref(facts);
    request_release(&request);
    return status == ST_OK && name ? take_own_name(planner, task, name, err) : status;
}

/* "-a-red-circle": the prompt's first words in ASCII, without their accents. */
static enum status slug_of(const char *prompt, char slug[SLUG_BYTES + 2], struct error *err)
{
    utf8proc_uint8_t *plain;
    size_t length = 0;
    bool gap = true;

    if (utf8proc_map((const utf8proc_uint8_t *)prompt, 0, &plain,
                     UTF8PROC_NULLTERM | UTF8PROC_DECOMPOSE | UTF8PROC_STRIPMARK) < 0)
        return fail_no_memory(err);
    for (const utf8proc_uint8_t *at = plain; *at && length < SLUG_BYTES; at++) {
        if (isalnum(*at) && gap)
            slug[length++] = '-';
        if (isalnum(*at))
            slug[length++] = (char)tolower(*at);
        gap = !isalnum(*at);
    }
    slug[length] = '\0';
    free(plain);
    return ST_OK;
}

/* A row keeps the file that it has, wherever it has moved; a new one takes no other row's. */
static enum status choose_name(struct planner *planner, struct task *task, size_t number,
                               struct error *err)
{
    const char *name = manifest_file_of(planner->manifest, task->key);
    const char *extension = planner->defaults->extension;
    char slug[SLUG_BYTES + 2];

    if (name && path_stays_inside(name) && !json_object_get(planner->taken, name))
        return take_name(planner, task, name, err);
    TRY(slug_of(row_value(task->row, "prompt"), slug, err));
    name = pool_printf(planner->pool, "%05zu%s.%s", number, slug, extension);
    if (name && (manifest_key_of(planner->manifest, name) || json_object_get(planner->taken, name)))
        name = pool_printf(planner->pool, "%05zu%s-%.8s.%s", number, slug, task->key, extension);
    return take_name(planner, task, name, err);
}

static enum status note_problem(struct planner *planner, struct task *task, enum status status,
                                struct error *err)
{
    if (status != ST_INVALID)
        return status;
    return (task->problem = pool_printf(planner->pool, "%s", err->text)) ? ST_OK
                                                                         : fail_no_memory(err);
}

static enum status plan(struct planner *planner, const struct list *list, struct task *tasks,
                        struct error *err)
{
    for (size_t i = 0; i < list->count; i++) {
        tasks[i].row = &list->rows[i];
        TRY(note_problem(planner, &tasks[i], identify(planner, &tasks[i], err), err));
    }
    for (size_t i = 0; i < list->count; i++) {
        if (!tasks[i].problem && !tasks[i].name)
            TRY(note_problem(planner, &tasks[i], choose_name(planner, &tasks[i], i + 1, err), err));
    }
    return ST_OK;
}

enum status tasks_plan(const struct list *list, const struct batch_defaults *defaults,
                       const struct manifest *manifest, struct pool *pool, struct task **out,
                       struct error *err)
{
    struct planner planner = {
        defaults, manifest, pool, json_object(), json_object(), json_object()
    };

    *out = pool_alloc(pool, list->count, sizeof **out);
    enum status status = *out ? plan(&planner, list, *out, err) : fail_no_memory(err);
    json_decref(planner.digests);
    json_decref(planner.twins);
    json_decref(planner.taken);
    return status;
}

enum status task_prepare_path(const struct task *task, const char *folder, char *path, size_t room,
                              struct error *err)
{
    struct stat about;

    for (const char *slash = task->name; (slash = strchr(slash, '/')); slash++) {
        snprintf(path, room, "%s/%.*s", folder, (int)(slash - task->name), task->name);
        if (lstat(path, &about) == 0 && S_ISLNK(about.st_mode))
            return fail(err, ST_INVALID, "%s is a link, which may lead out of the folder", path);
    }
    if ((size_t)snprintf(path, room, "%s/%s", folder, task->name) >= room)
        return fail(err, ST_INVALID, "the name is too long");
    TRY(folder_create_above(path, err));
    return file_check_writable(path, err);
}
