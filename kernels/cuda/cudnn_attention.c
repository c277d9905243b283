/* One-node attention graphs through cuDNN 9's back-end API. A shape gets the first engine that the
 * heuristic offers, never a timed choice. Planning compiles a kernel, which takes over half a
 * second; with dynamic shapes and a kernel cache, later lengths reuse it. */
#include "kernels/cuda/cudnn_attention.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "kernels/cuda/ops.h"

enum { MIN_VERSION = 91400, MAX_ENGINES = 8, KEPT_PLANS = 8, MAX_DESCRIPTORS = 16 + MAX_ENGINES };

/* From cudnn_graph.h, which the toolkit does not include. */
enum kind {
    ENGINE_CONFIG = 3,
    HEURISTIC = 4,
    EXECUTION_PLAN = 5,
    OPERATION_GRAPH = 15,
    VARIANT_PACK = 16,
    TENSOR = 17,
    KERNEL_CACHE = 34,
    ATTENTION = 41,
};

enum attribute {
    HEURISTIC_MODE = 200,
    HEURISTIC_GRAPH = 201,
    HEURISTIC_RESULTS = 202,
    PLAN_HANDLE = 400,
    PLAN_ENGINE_CONFIG = 401,
    PLAN_WORKSPACE_SIZE = 402,
    PLAN_KERNEL_CACHE = 406,
    GRAPH_HANDLE = 800,
    GRAPH_OPERATIONS = 801,
    GRAPH_DYNAMIC_SHAPES = 803,
    TENSOR_ALIGNMENT = 900,
    TENSOR_DATA_TYPE = 901,
    TENSOR_SIZES = 902,
    TENSOR_STRIDES = 903,
    TENSOR_ID = 906,
    TENSOR_BY_VALUE = 908,
    PACK_IDS = 1000,
    PACK_POINTERS = 1001,
    PACK_WORKSPACE = 1003,
    CACHE_GRAPH = 2400,
    ATTENTION_Q = 2800, /* k, v and the result follow */
    ATTENTION_SCALE = 2805,
};

enum type {
    AS_HANDLE = 0,
    AS_DATA_TYPE = 1,
    AS_BOOL = 2,
    AS_INT64 = 3,
    AS_POINTER = 6,
    AS_MODE = 8,
    AS_DESCRIPTOR = 15,
};

enum { DATA_F32 = 0, DATA_BF16 = 9, MODE_A = 3 };

/* An operand's id is its index plus one. */
enum { Q, K, V, OUT, SCALE, OPERANDS };

static struct {
    size_t (*version)(void);
    int (*open)(void **handle);
    int (*close)(void *handle);
    int (*set_stream)(void *handle, CUstream stream);
    int (*create)(enum kind kind, void **descriptor);
    int (*destroy)(void *descriptor);
    int (*set)(void *descriptor, enum attribute, enum type, int64_t count, const void *values);
    int (*get)(void *descriptor, enum attribute, enum type, int64_t room, int64_t *count,
               void *values);
    int (*finish)(void *descriptor);
    int (*execute)(void *handle, void *plan, void *pack);
} cudnn;

/* Descriptors that are released together. After a failure, further steps do nothing. */
struct builder {
    void *made[MAX_DESCRIPTORS];
    int count;
    int failure; /* cuDNN's status */
};

struct shape {
    int64_t length, query_heads, kv_heads, size, qkv_stride, out_stride;
};

struct kept_plan {
    struct shape shape;
    struct builder parts;
    void *plan; /* NULL if cuDNN has none */
};

/* Captured graphs outlive the kept plans, so the cache, which holds their kernels, never goes. */
struct attention_state {
    void *handle;
    struct builder lasting;
    void *kernel_cache;
    struct kept_plan plans[KEPT_PLANS];
    int next;
};

int attention_cudnn_version(void)
{
    static const char *const sonames[] = { "libcudnn.so.9", NULL };
    static const char *const names[] = {
        "cudnnGetVersion",
        "cudnnCreate",
        "cudnnDestroy",
        "cudnnSetStream",
        "cudnnBackendCreateDescriptor",
        "cudnnBackendDestroyDescriptor",
        "cudnnBackendSetAttribute",
        "cudnnBackendGetAttribute",
        "cudnnBackendFinalize",
        "cudnnBackendExecute",
    };
    static int version = -1;
    struct error ignored;

    if (version < 0)
        version =
            library_bind(sonames, names, COUNT_OF(names), &cudnn, &ignored) ? cudnn.version() : 0;
    return version >= MIN_VERSION ? version : 0;
}

static void *create(struct builder *b, enum kind kind)
{
    if (!b->failure)
        b->failure = cudnn.create(kind, &b->made[b->count]);
    return b->failure ? NULL : b->made[b->count++];
}

static void set(struct builder *b, void *descriptor, enum attribute attribute, enum type type,
                int count, const void *values)
{
    if (!b->failure)
        b->failure = cudnn.set(descriptor, attribute, type, count, values);
}

static void attach(struct builder *b, void *descriptor, enum attribute attribute, void *other)
{
    set(b, descriptor, attribute, AS_DESCRIPTOR, 1, &other);
}

static void *finish(struct builder *b, void *descriptor)
{
    if (!b->failure)
        b->failure = cudnn.finish(descriptor);
    return b->failure ? NULL : descriptor;
}

static void release(struct builder *b)
{
    while (b->count)
        cudnn.destroy(b->made[--b->count]);
    b->failure = 0;
}

static void *describe_operand(struct builder *b, const struct shape *shape, int operand)
{
    static const int64_t ones[] = { 1, 1, 1, 1 };
    bool scalar = operand == SCALE;
    int64_t stride = operand == OUT ? shape->out_stride : shape->qkv_stride;
    int64_t heads = operand == K || operand == V ? shape->kv_heads : shape->query_heads;
    int64_t sizes[] = { 1, heads, shape->length, shape->size };
    int64_t strides[] = { shape->length * stride, shape->size, stride, 1 };
    void *tensor = create(b, TENSOR);

    set(b, tensor, TENSOR_DATA_TYPE, AS_DATA_TYPE, 1, &(int){ scalar ? DATA_F32 : DATA_BF16 });
    set(b, tensor, TENSOR_SIZES, AS_INT64, 4, scalar ? ones : sizes);
    set(b, tensor, TENSOR_STRIDES, AS_INT64, 4, scalar ? ones : strides);
    set(b, tensor, TENSOR_ID, AS_INT64, 1, &(int64_t){ operand + 1 });
    set(b, tensor, TENSOR_ALIGNMENT, AS_INT64, 1, &(int64_t){ scalar ? 4 : 16 });
    set(b, tensor, TENSOR_BY_VALUE, AS_BOOL, 1, &scalar);
    return finish(b, tensor);
}

static void *describe_graph(struct builder *b, void *handle, const struct shape *shape)
{
    void *attention = create(b, ATTENTION), *graph = create(b, OPERATION_GRAPH);

    for (int i = 0; i < OPERANDS; i++)
        attach(b, attention, i == SCALE ? ATTENTION_SCALE : ATTENTION_Q + i,
               describe_operand(b, shape, i));
    attach(b, graph, GRAPH_OPERATIONS, finish(b, attention));
    set(b, graph, GRAPH_HANDLE, AS_HANDLE, 1, &handle);
    set(b, graph, GRAPH_DYNAMIC_SHAPES, AS_BOOL, 1, &(bool){ true });
    return finish(b, graph);
}

static void *plan_engine(struct builder *b, const struct attention_state *state, void *engine)
{
    void *plan = create(b, EXECUTION_PLAN);
    int64_t bytes = 0, count;

    set(b, plan, PLAN_HANDLE, AS_HANDLE, 1, &state->handle);
    attach(b, plan, PLAN_ENGINE_CONFIG, engine);
    attach(b, plan, PLAN_KERNEL_CACHE, state->kernel_cache);
    if (finish(b, plan))
        b->failure = cudnn.get(plan, PLAN_WORKSPACE_SIZE, AS_INT64, 1, &count, &bytes);
    return b->failure || bytes > CARD_WORKSPACE_BYTES ? NULL : plan;
}

static void *plan_shape(struct builder *b, const struct attention_state *state,
                        const struct shape *shape)
{
    void *heuristic = create(b, HEURISTIC), *engines[MAX_ENGINES];
    int64_t count = 0;

    attach(b, heuristic, HEURISTIC_GRAPH, describe_graph(b, state->handle, shape));
    set(b, heuristic, HEURISTIC_MODE, AS_MODE, 1, &(int){ MODE_A });
    for (int i = 0; i < MAX_ENGINES; i++)
        engines[i] = create(b, ENGINE_CONFIG);
    if (finish(b, heuristic))
        b->failure =
            cudnn.get(heuristic, HEURISTIC_RESULTS, AS_DESCRIPTOR, MAX_ENGINES, &count, engines);
    return count ? plan_engine(b, state, engines[0]) : NULL;
}

static void *find_plan(struct attention_state *state, const struct shape *shape)
{
    for (int i = 0; i < KEPT_PLANS; i++)
        if (!memcmp(&state->plans[i].shape, shape, sizeof *shape))
            return state->plans[i].plan;

    struct kept_plan *kept = &state->plans[state->next];
    state->next = (state->next + 1) % KEPT_PLANS;
    release(&kept->parts);
    kept->shape = *shape;
    kept->plan = plan_shape(&kept->parts, state, shape);
    return kept->plan;
}

/* The cache takes graphs of the same form as `shape`'s, whatever their sizes. */
static enum status open_state(struct card *card, const struct shape *shape, struct error *err)
{
    struct attention_state *state = calloc(1, sizeof *state);

    if (!state)
        return fail_no_memory(err);
    card->attention = state;

    struct builder *b = &state->lasting;
    b->failure = cudnn.open(&state->handle);
    void *cache = create(b, KERNEL_CACHE);
    attach(b, cache, CACHE_GRAPH, describe_graph(b, state->handle, shape));
    state->kernel_cache = finish(b, cache);
    return ST_OK;
}

static enum status execute(const struct launch *at, void *plan, const struct attention_args *args,
                           struct error *err)
{
    static const int64_t ids[OPERANDS] = { 1, 2, 3, 4, 5 };
    uint64_t head_bytes = args->size * sizeof(uint16_t);
    uint64_t pointers[OPERANDS] = {
        [Q] = args->qkv.address,
        [K] = args->qkv.address + args->query_heads * head_bytes,
        [V] = args->qkv.address + (args->query_heads + args->kv_heads) * head_bytes,
        [OUT] = args->out.address,
        [SCALE] = (uintptr_t)&args->scale,
    };
    void *handle = at->card->attention->handle;
    struct builder b = { .failure = cudnn.set_stream(handle, at->stream) };
    void *pack = create(&b, VARIANT_PACK);

    set(&b, pack, PACK_IDS, AS_INT64, OPERANDS, ids);
    set(&b, pack, PACK_POINTERS, AS_POINTER, OPERANDS, pointers);
    set(&b, pack, PACK_WORKSPACE, AS_POINTER, 1, &at->card->workspace);
    int failure = finish(&b, pack) ? cudnn.execute(handle, plan, pack) : b.failure;
    release(&b);
    return failure ? fail(err, ST_DEVICE_LOST, "cuDNN's attention failed with status %d", failure)
                   : ST_OK;
}

enum status cudnn_attend(const struct launch *at, const struct attention_args *args,
                         struct error *err)
{
    struct shape shape = { args->length, args->query_heads, args->kv_heads,
                           args->size,   args->qkv.stride,  args->out.stride };

    if (!attention_cudnn_version())
        return fail(err, ST_UNSUPPORTED, "cuDNN 9.14 or later is not installed");
    if (!at->card->attention)
        TRY(open_state(at->card, &shape, err));

    struct attention_state *state = at->card->attention;
    void *plan = state->kernel_cache ? find_plan(state, &shape) : NULL;
    if (!plan)
        return fail(err, ST_UNSUPPORTED, "cuDNN has no attention for this shape");
    return at->rehearsal ? ST_OK : execute(at, plan, args, err);
}

void attention_close(struct card *card)
{
    struct attention_state *state = card->attention;

    if (!state)
        return;
    for (int i = 0; i < KEPT_PLANS; i++)
        release(&state->plans[i].parts);
    release(&state->lasting);
    if (state->handle)
        cudnn.close(state->handle);
    free(state);
    card->attention = NULL;
}
