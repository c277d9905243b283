/* OP_ATTENTION: picks a kernel by the card and the shape alone, and runs it on each sequence. */
#include <assert.h>
#include <stdio.h>

#include "base/size.h"
#include "kernels/cuda/ops/attention_codes.h"
#include "kernels/cuda/ops/cudnn_attention.h"
#include "kernels/cuda/ops/hopper.h"
#include "kernels/cuda/ops/ops.h"
#include "kernels/plan/executor.h"

enum { MAX_HEADS = 65535, CUDNN_MIN_LENGTH = 1024 };

/* See hopper_flash.cu. A step takes as many keys as registers and shared memory allow. */
struct hopper_tiling {
    int size, values;
    int keys[2]; /* with two warpgroups, and with three; 0 if that is too many */
};

static const struct hopper_tiling hopper_tilings[] = {
    { 64, 64, { 176, 128 } }, { 96, 96, { 176, 112 } }, { 128, 128, { 176, 80 } },
    { 384, 192, { 48 } },     { 512, 256, { 32 } },
};

static bool suits_tensor_cores(const struct card *card, const struct plan *plan,
                               const struct node *node)
{
    val q = node->in[ATTEND_Q], kv = node->in[ATTEND_KV];

    return card_trusts(card, "flash.cu") && q.dtype == DT_BF16 && kv.dtype == DT_BF16 &&
           node->out.dtype == DT_BF16 && node->as.attention.heads.size % 8 == 0 &&
           node->as.attention.scale > 0 && val_aligned(plan, q, 16) && val_aligned(plan, kv, 16) &&
           val_aligned(plan, node->out, 16);
}

static const struct hopper_tiling *hopper_tiling(const struct card *card,
                                                 const struct attention *how)
{
    if (!card->hopper || !card_trusts(card, "hopper_flash.cu") || how->causal || how->softcap)
        return NULL;
    for (size_t i = 0; i < COUNT_OF(hopper_tilings); i++)
        if (hopper_tilings[i].size == how->heads.size)
            return &hopper_tilings[i];
    return NULL;
}

static bool has_ranges(const struct node *node)
{
    return node->in[ATTEND_RANGES].buffer;
}

/* A tile of keys shares one scale, so a key outside a query's range could change its result. */
static bool suits_int8_scores(const struct card *card, const struct node *node, int keys)
{
    const struct attention *how = &node->as.attention;

    return card->quantised && keys >= INT8_SCORES_MIN_KEYS && !has_ranges(node) &&
           hopper_tiling(card, how) && how->heads.size <= CODE_ROW_BYTES &&
           card_trusts(card, "attention_codes.cu");
}

/* Values in e4m3 add little to fp8's error, but int8 has no room for them. */
static bool suits_fp8_values(const struct card *card, const struct node *node, int keys)
{
    return card->quantised == DT_F8_E4M3 && suits_int8_scores(card, node, keys) &&
           card_trusts(card, "hopper_flash_fp8.cu");
}

/* Whether q, k and v lie side by side in the same rows. */
static bool is_joined(const struct node *node)
{
    val q = node->in[ATTEND_Q], kv = node->in[ATTEND_KV];

    return q.buffer == kv.buffer && q.row0 == kv.row0 && q.rows == kv.rows &&
           q.col0 + q.cols == kv.col0;
}

/* Data-centre cards from Hopper on need instructions of their own for full speed. */
static bool suits_cudnn(const struct card *card, const struct node *node, int length)
{
    const struct attention *how = &node->as.attention;

    return is_joined(node) && !has_ranges(node) && !card->no_cudnn && card->capability >= 90 &&
           card->capability < 110 && length >= CUDNN_MIN_LENGTH && how->heads.size <= 128 &&
           !how->causal && !how->softcap && !hopper_tiling(card, how) &&
           card_trusts(card, "cuDNN") && attention_cudnn_version();
}

static struct boxes code_boxes(struct tensor codes, int rows, int box_rows)
{
    return (struct boxes){ codes, { codes.stride, rows }, { CODE_ROW_BYTES, box_rows } };
}

/* Either of Hopper's kernels. */
static enum status launch_mapped(const struct launch *at, const struct kernel_call *call,
                                 struct attention_args *args, const struct boxes qkv[3],
                                 struct error *err)
{
    CUtensorMap maps[3];

    for (int i = 0; i < 3 && !at->dry_run; i++)
        TRY(hopper_map(&qkv[i], &maps[i], err));
    return launch_kernel(at, call, (void *[]){ args, &maps[0], &maps[1], &maps[2] }, err);
}

static enum status launch_fp8(const struct launch *at, const struct node *node,
                              struct attention_args *args, struct error *err)
{
    uint64_t tiles = ceil_div(args->queries, FP8_FLASH_GROUPS * WGMMA_ROWS) * args->query_heads;
    struct kernel_call call = hopper_call(at->card, FP8_FLASH_GROUPS * tiles, FP8_FLASH_GROUPS, 1);
    char defines[16];

    TRY(attention_codes_launch(at, args, launch_scratch(at, node), FP8_FLASH_KEYS, true, err));
    const struct boxes qkv[] = {
        code_boxes(args->codes.q, args->queries, WGMMA_ROWS),
        code_boxes(args->codes.k, args->keys, FP8_FLASH_KEYS),
        code_boxes(args->codes.v, args->kv_heads * attention_value_rows(args->size, args->keys),
                   args->size + VALUE_EXTRA_ROWS),
    };
    snprintf(defines, sizeof defines, "HEAD=%d", args->size);
    call.source = "hopper_flash_fp8.cu";
    call.name = "hopper_flash_fp8";
    call.defines = defines;
    return launch_mapped(at, &call, args, qkv, err);
}

static enum status launch_groups(const struct launch *at, const struct node *node, int groups,
                                 struct attention_args *args, struct error *err)
{
    const struct hopper_tiling *tiling = hopper_tiling(at->card, &node->as.attention);
    bool int8 = suits_int8_scores(at->card, node, args->keys);
    int q_cols = args->query_heads * args->size, kv_cols = 2 * args->kv_heads * args->size;
    int panel_cols = args->size % 64 ? 32 : 64, key_count = tiling->keys[groups - 2];
    uint64_t tiles = ceil_div(args->queries, groups * WGMMA_ROWS) * args->query_heads *
                     (args->size / tiling->values);
    struct boxes queries = { args->q, { q_cols, args->queries }, { panel_cols, WGMMA_ROWS } };
    struct boxes values = { args->kv, { kv_cols, args->keys }, { panel_cols, key_count } };
    struct boxes keys = values;
    struct kernel_call call = hopper_call(at->card, tiles, groups, 1);
    char defines[80];

    if (int8) {
        TRY(attention_codes_launch(at, args, launch_scratch(at, node), key_count, false, err));
        queries = code_boxes(args->codes.q, args->queries, WGMMA_ROWS);
        keys = code_boxes(args->codes.k, args->keys, key_count);
    }
    snprintf(defines, sizeof defines, "HEAD=%d VALUES=%d GROUPS=%d KEYS=%d RANGES=%d INT8=%d",
             tiling->size, tiling->values, groups, key_count, args->ranges.address != 0, int8);
    call.source = "hopper_flash.cu";
    call.name = "hopper_flash";
    call.defines = defines;
    return launch_mapped(at, &call, args, (struct boxes[]){ queries, keys, values }, err);
}

/* Three warpgroups, or two where that saves enough of the last wave to make up for fetching more.
 */
static int choose_groups(const struct card *card, const struct attention_args *args)
{
    uint64_t time[2];

    for (int groups = 2; groups <= 3; groups++) {
        uint64_t tiles = ceil_div(args->queries, groups * WGMMA_ROWS) * args->query_heads;
        time[groups - 2] = groups * ceil_div(tiles, card->multiprocessors);
    }
    return time[0] * 107 < time[1] * 100 ? 2 : 3;
}

/* Another prompt's length may want the other count of warpgroups, so a dry run launches both. */
static enum status launch_hopper(const struct launch *at, const struct node *node,
                                 struct attention_args *args, struct error *err)
{
    if (suits_fp8_values(at->card, node, args->keys))
        return launch_fp8(at, node, args, err);
    if (!hopper_tiling(at->card, &node->as.attention)->keys[1])
        return launch_groups(at, node, 2, args, err);

    int groups = choose_groups(at->card, args);
    if (at->dry_run)
        TRY(launch_groups(at, node, groups == 2 ? 3 : 2, args, err));
    return launch_groups(at, node, groups, args, err);
}

static enum status launch_flash(const struct launch *at, struct attention_args *args,
                                struct error *err)
{
    int head = args->size <= 128 ? round_up(args->size, 32) : 0;
    char defines[32];
    struct kernel_call call = {
        .source = "flash.cu",
        .defines = defines,
        .name = "flash",
        .grid = { ceil_div(args->queries, FLASH_ROWS), args->query_heads,
                  ceil_div(args->size, FLASH_WIDE_VALUES) },
        .block = { head ? 128 : 256 },
        .shared_bytes =
            head ? (FLASH_ROWS + 2 * FLASH_KEYS) * (2 * head + FLASH_PAD_BYTES)
                 : FLASH_WIDE_BUFFERS * FLASH_KEYS * (2 * FLASH_WIDE_VALUES + FLASH_PAD_BYTES),
    };

    snprintf(defines, sizeof defines, "HEAD=%d RANGES=%d", head, args->ranges.address != 0);
    return launch_kernel(at, &call, (void *[]){ args }, err);
}

static uint64_t plain_shared_bytes(int size)
{
    return PLAIN_ATTENTION_WARPS * sizeof(float) * 2 * size;
}

static enum status launch_plain(const struct launch *at, const char *name,
                                struct attention_args *args, struct error *err)
{
    struct kernel_call call = {
        .source = "plain_attention.cu",
        .name = name,
        .grid = { ceil_div(args->queries, PLAIN_ATTENTION_WARPS), args->query_heads },
        .block = { 32 * PLAIN_ATTENTION_WARPS },
        .shared_bytes = plain_shared_bytes(args->size),
    };

    return launch_kernel(at, &call, (void *[]){ args }, err);
}

static enum status launch_tensor_cores(const struct launch *at, const struct node *node,
                                       struct attention_args *args, struct error *err)
{
    if (hopper_tiling(at->card, &node->as.attention))
        return launch_hopper(at, node, args, err);
    enum status status = suits_cudnn(at->card, node, args->queries)
                             ? cudnn_attend(at, args, launch_scratch(at, node), err)
                             : ST_UNSUPPORTED;
    if (status == ST_OK)
        launch_observe(at, "cuDNN", "attention");
    return status == ST_UNSUPPORTED ? launch_flash(at, args, err) : status;
}

/* The sequence's queries and its keys both start at row `first`. */
static enum status launch_sequence(const struct launch *at, const struct node *node, int first,
                                   int queries, int keys, struct error *err)
{
    const struct attention *how = &node->as.attention;
    val q = node->in[ATTEND_Q], kv = node->in[ATTEND_KV], out = node->out;

    if (!queries)
        return ST_OK;
    q.row0 += first;
    kv.row0 += first;
    out.row0 += first;
    struct attention_args args = {
        .q = launch_tensor(at, q),
        .kv = launch_tensor(at, kv),
        .out = launch_tensor(at, out),
        .ranges = launch_tensor(at, node->in[ATTEND_RANGES]),
        .queries = queries,
        .keys = keys,
        .query_heads = how->heads.query,
        .kv_heads = how->heads.kv,
        .size = how->heads.size,
        .causal = how->causal,
        .scale = how->scale,
        .softcap = how->softcap,
    };
    if (!suits_tensor_cores(at->card, at->plan, node))
        return launch_plain(at, "plain_attention", &args, err);
    TRY(launch_tensor_cores(at, node, &args, err));
    return has_ranges(node) ? launch_plain(at, "mend_attention", &args, err) : ST_OK;
}

static enum status launch(const struct launch *at, const struct node *node, struct error *err)
{
    int split = node->as.attention.split;

    assert((!split && !node->as.attention.causal) || (is_joined(node) && !has_ranges(node)));
    TRY(launch_sequence(at, node, 0, split, split, err));
    return launch_sequence(at, node, split, node->out.rows - split,
                           node->in[ATTEND_KV].rows - split, err);
}

static enum status check(const struct card *card, const struct plan *plan, const struct node *node,
                         struct error *err)
{
    struct heads heads = node->as.attention.heads;

    if (heads.query > MAX_HEADS ||
        ((!suits_tensor_cores(card, plan, node) || has_ranges(node)) &&
         plain_shared_bytes(heads.size) > (uint64_t)card->max_shared_bytes))
        return fail(err, ST_UNSUPPORTED, "no attention kernel for %d heads of size %d", heads.query,
                    heads.size);
    return ST_OK;
}

static uint64_t scratch_bytes(const struct card *card, const struct plan *plan,
                              const struct node *node)
{
    const struct attention *how = &node->as.attention;
    int length = MAX(how->split, node->out.rows - how->split);
    int keys = MAX(how->split, node->in[ATTEND_KV].rows - how->split);

    if (suits_tensor_cores(card, plan, node) && suits_int8_scores(card, node, keys))
        return attention_codes_scratch_bytes(how->heads, length, keys,
                                             suits_fp8_values(card, node, keys));
    if (!suits_tensor_cores(card, plan, node) || !suits_cudnn(card, node, length))
        return 0;
    return cudnn_scratch_bytes(how->heads, length);
}

const struct cuda_op attention_op = { check, scratch_bytes, launch };
