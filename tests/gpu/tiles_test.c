/* The tensor-core kernels at sizes where each block walks several tiles. The scalar definitions
 * would take minutes there, so the reference is the f32 executor, whose kernels are others and
 * which the op cases hold to those definitions.
 *
 * usage: tiles_test [PATTERN [WORD]]    the tests whose names match, on the cases that have the
 * word
 */
#include <math.h>

#include "base/half.h"
#include "base/size.h"
#include "kernels/proof/trial.h"
#include "tests/gpu/options.h"
#include "tests/support/reference.h"
#include "tests/support/testing.h"

/* Of each row's error, in root mean squares of the whole result and of that row. */
#define BF16_TOLERANCE 8e-3
#define INT8_TOLERANCE 3e-2
#define INT8_SCORES_TOLERANCE 4.5e-2
#define FP8_TOLERANCE 8e-2

/* Ports are f32 for every executor. */
static val input(struct draw *d, int rows, int cols, float deviation)
{
    return op_convert(d->plan, draw_input(d, AS_F32, rows, cols, 0, deviation), DT_NONE);
}

static void output(struct draw *d, val x)
{
    draw_output(d, op_convert(d->plan, x, DT_F32));
}

static void record_attention(struct draw *d, int variant)
{
    /* Each split sequence takes another tile height than its twin. */
    static const struct {
        int rows, split;
        struct heads heads;
    } shapes[] = {
        { 3781, 1700, { 14, 14, 128 } }, { 2500, 1057, { 24, 8, 96 } },
        { 2500, 1100, { 20, 4, 64 } },   { 1100, 0, { 2, 2, 120 } },
        { 8500, 0, { 1, 1, 512 } },      { 1333, 0, { 1, 1, 384 } },
        { 700, 0, { 1, 1, 1152 } },
    };
    struct attention how = { .heads = shapes[variant].heads, .split = shapes[variant].split };
    int rows = shapes[variant].rows, cols = (how.heads.query + 2 * how.heads.kv) * how.heads.size;

    draw_name(d, "attention over %d rows, heads of %d", rows, how.heads.size);
    output(d, op_attention(d->plan, input(d, rows, cols, 1.5f), how));
}

/* Keys that have much in common, which int8 scores must take off; and rows of zeros. */
static void record_off_centre(struct draw *d, int variant)
{
    struct attention how = { .heads = { 6, 2, 64 + 32 * variant } };
    int size = how.heads.size;
    bool is_new = !d->inputs[0];
    val qkv = draw_input(d, AS_F32, 1201, 10 * size, 0, 1.5f);

    for (int col = 6 * size; col < 8 * size && is_new; col++)
        for (int row = 0; row < qkv.rows; row++)
            *draw_value(d, qkv, row, col) += (float)(col * 29 % 41 - 20);
    for (int col = 0; col < 6 * size; col++)
        *draw_value(d, qkv, 17, col) = 0;
    draw_name(d, "attention over keys off centre, heads of %d", size);
    output(d, op_attention(d->plan, op_convert(d->plan, qkv, DT_NONE), how));
}

/* In each head one key, at any step, outscores the rest by far more than f32's range. */
static void record_loud_keys(struct draw *d, int variant)
{
    enum { HEADS = 8, SIZE = 128 };
    val qkv = draw_input(d, AS_F32, 1100, 3 * HEADS * SIZE, 0, 1);

    (void)variant;
    for (int head = 0; head < HEADS; head++) {
        for (int row = 0; row < qkv.rows; row++)
            *draw_value(d, qkv, row, head * SIZE) = 12;
        *draw_value(d, qkv, head * 157, (HEADS + head) * SIZE) = 40 * (float)(head + 1);
    }
    draw_name(d, "attention over a loud key");
    output(d, op_attention(d->plan, op_convert(d->plan, qkv, DT_NONE),
                           (struct attention){ .heads = { HEADS, HEADS, SIZE } }));
}

/* In each head one key takes half of the weight, and thousands with like values share the rest.
 * e4m3 loses those if it weighs them against the one, or if the tensor cores sum them all. */
static void record_sink(struct draw *d, int variant)
{
    enum { HEADS = 4, SIZE = 128, KEYS = 16500 };
    val q = draw_input(d, AS_F32, 300, HEADS * SIZE, 0, 0.1f);
    bool is_new = !d->inputs[1];
    val kv = draw_input(d, AS_F32, KEYS, 2 * HEADS * SIZE, 0, 0.3f);

    (void)variant;
    for (int head = 0; head < HEADS && is_new; head++) {
        int sink = head * (KEYS - 1) / (HEADS - 1);

        for (int row = 0; row < q.rows; row++)
            *draw_value(d, q, row, head * SIZE) = 11;
        *draw_value(d, kv, sink, head * SIZE) = 10;
        for (int i = 0; i < KEYS * SIZE; i++)
            *draw_value(d, kv, i / SIZE, (HEADS + head) * SIZE + i % SIZE) += i / SIZE != sink;
    }
    draw_name(d, "attention over a sink and a long tail");
    q = op_convert(d->plan, q, DT_NONE);
    output(d, op_attention_over(d->plan, q, op_convert(d->plan, kv, DT_NONE), (val){ 0 },
                                (struct attention){ .heads = { HEADS, HEADS, SIZE } }));
}

static void record_attention_over(struct draw *d, int variant)
{
    /* Between them: both tile heights of each head. */
    static const struct {
        int rows, keys;
        struct heads heads;
    } shapes[] = {
        { 1700, 2300, { 14, 14, 128 } }, { 2081, 2081, { 14, 2, 128 } },
        { 1057, 1500, { 24, 8, 96 } },   { 1443, 1443, { 24, 8, 96 } },
        { 1100, 1100, { 20, 4, 64 } },   { 1400, 1900, { 20, 4, 64 } },
    };
    enum { KINDS = RANGE_KINDS + 1 }; /* the last has no ranges */
    /* The first two shapes get every kind, and the others the wild one. */
    int shape = variant < 2 * KINDS ? variant / KINDS : variant - 2 * KINDS + 2;
    int kind = shape < 2 ? variant % KINDS : RANGES_WILD;
    int rows = shapes[shape].rows, keys = shapes[shape].keys;
    struct attention how = { .heads = shapes[shape].heads };
    val q = input(d, rows, how.heads.query * how.heads.size, 1.5f);
    val kv = input(d, keys, 2 * how.heads.kv * how.heads.size, 1.5f);
    val ranges = kind < RANGE_KINDS ? draw_ranges(d, kind, rows, keys) : (val){ 0 };

    draw_name(d, "attention of %d rows over %d keys, heads of %d, ranges %d", rows, keys,
              how.heads.size, kind);
    output(d, op_attention_over(d->plan, q, kv, ranges, how));
}

static void record_product(struct draw *d, int variant)
{
    /* Between them: a last wave in two pieces and in three, an odd count of tiles across, and
     * several bands. */
    static const int shapes[][3] = {
        { 4128, 400, 2304 }, { 4096, 528, 2048 },  { 2050, 1040, 2864 },
        { 1025, 48, 80 },    { 2100, 256, 16384 }, /* two strips of cuBLASLt's int8 */
    };
    const int *shape = shapes[variant / 3];
    struct linear layer = { draw_matrix(d, DT_BF16, shape[2], shape[1]),
                            draw_vector(d, shape[2], 0), false };
    val y = op_linear(d->plan, input(d, shape[0], shape[1], 1), layer);

    if (variant % 3)
        y = variant % 3 == 1 ? op_glu(d->plan, y, ACT_SILU) : op_act(d->plan, y, ACT_GELU_TANH);
    draw_name(d, "product %dx%dx%d, epilogue %d", shape[0], shape[1], shape[2], variant % 3);
    output(d, y);
}

static void record_rope(struct draw *d, int variant)
{
    enum { DEPTH = 272 };
    int rows = variant % 4 < 2 ? 2100 : 1024;
    struct rope how = { .heads = { 9, 3, variant & 1 ? 96 : 128 },
                        .eps = 1e-5f,
                        .halves = variant & 4 };
    int cols = (how.heads.query + 2 * how.heads.kv) * how.heads.size;
    struct linear layer = { draw_matrix(d, DT_BF16, cols, DEPTH), draw_vector(d, cols, 0), false };
    val table = draw_input(d, AS_F32, rows, how.heads.size, 0, 0.7f);

    if (variant % 4 < 2) {
        how.q_gain = draw_vector(d, how.heads.size, 1);
        how.k_gain = draw_vector(d, how.heads.size, 1);
    }
    draw_name(d, "product and rope, heads of %d, gains %d, halves %d", how.heads.size, !!how.q_gain,
              how.halves);
    output(d, op_qk_rope(d->plan, op_linear(d->plan, input(d, rows, DEPTH, 1), layer), table, how));
}

/* A short stream runs in the side lane, and meets a long one in each layer's attention. */
static void record_streams(struct draw *d, int variant)
{
    enum { WIDTH = 256, LAYERS = 3 };
    struct plan *p = d->plan;
    const struct modulated rms = { .norm = { NORM_RMS, 1e-5f, NULL } };
    val x[2] = { input(d, 2048, WIDTH, 1), input(d, 61, WIDTH, 1) }, h[2];

    (void)variant;
    for (int layer = 0; layer < LAYERS; layer++) {
        for (int s = 0; s < 2; s++)
            h[s] =
                op_linear(p, op_norm(p, x[s], rms),
                          (struct linear){ .weight = draw_matrix(d, DT_BF16, 3 * WIDTH, WIDTH) });
        val joint = op_attention(p, op_join_rows(p, h, 2),
                                 (struct attention){ .heads = { 2, 2, WIDTH / 2 } });
        for (int s = 0; s < 2; s++) {
            h[s] = view_rows(p, joint, s * x[0].rows, x[s].rows);
            h[s] = op_linear(p, op_norm(p, h[s], rms),
                             (struct linear){ .weight = draw_matrix(d, DT_BF16, WIDTH, WIDTH) });
            x[s] = op_residual(p, x[s], h[s], (struct branch){ 0 });
        }
    }
    draw_name(d, "two streams of products");
    d->slack = 2;
    output(d, op_join_rows(p, x, 2));
}

/* Two streams through layers of one shape, each with a rope, a gated unit and residuals. */
static void record_pairs(struct draw *d, int variant)
{
    enum storage { DENSE, PACKED, PATCHED };
    static const struct {
        int rows[2], width;
        enum storage up[2];
    } shapes[] = {
        /* Short last tiles that share a row, and that do not; a last column that is not whole. */
        { { 4096, 61 }, 1536, { DENSE, DENSE } },
        { { 4096, 512 }, 640, { DENSE, DENSE } },
        { { 4224, 130 }, 272, { DENSE, DENSE } },
        { { 1100, 1 }, 384, { DENSE, DENSE } },
        { { 8192, 70 }, 768, { DENSE, DENSE } },
        /* A packed matrix makes its pair launch apart. A patched one runs from a merged copy. */
        { { 4096, 61 }, 384, { PACKED, DENSE } },
        { { 4096, 61 }, 384, { DENSE, PACKED } },
        { { 4096, 61 }, 384, { PACKED, PACKED } },
        { { 4096, 61 }, 384, { PATCHED, PATCHED } },
        { { 4096, 61 }, 384, { PATCHED, PACKED } },
    };
    const int *rows = shapes[variant].rows, width = shapes[variant].width;
    const enum storage *storage = shapes[variant].up;
    struct plan *p = d->plan;
    val x[2];

    for (int s = 0; s < 2; s++) {
        struct rope rope = {
            { 1, 1, 128 }, draw_vector(d, 128, 1), draw_vector(d, 128, 1), 1e-5f, false
        };
        struct linear qkv = { draw_matrix(d, DT_BF16, 384, width), draw_vector(d, 384, 0), false };
        struct linear up = { .weight = draw_matrix(d, storage[s] == PACKED ? DT_Q8_0 : DT_BF16,
                                                   2 * width, 384) };
        struct linear down = { draw_matrix(d, DT_BF16, width, width), draw_vector(d, width, 0),
                               false };
        val table = draw_input(d, AS_F32, rows[s], 128, 0, 0.7f);
        struct branch gated = { .gate = draw_input(d, AS_F32, 1, width, 0, 1) };

        if (storage[s] == PATCHED)
            draw_patch(d, &up.weight->part[0], false, 0);
        x[s] = input(d, rows[s], width, 1);
        x[s] = op_residual(p, x[s], x[s], (struct branch){ 0 }); /* the stream's own dtype */
        val h = op_qk_rope(p, op_linear(p, x[s], qkv), table, rope);
        h = op_linear(p, op_glu(p, op_linear(p, h, up), ACT_SILU), down);
        x[s] = op_residual(p, x[s], h, variant % 2 ? (struct branch){ 0 } : gated);
    }
    draw_name(d, "pairs of products, %d and %d rows of %d, storage %d and %d", rows[0], rows[1],
              width, storage[0], storage[1]);
    output(d, op_join_rows(p, x, 2));
}

static struct conv draw_conv(struct draw *d, int in, int out, bool upsample)
{
    const struct weight *kernel = draw_kernel(d, DT_BF16, out, in, 3);
    return (struct conv){ kernel, draw_vector(d, out, 0.5f), .upsample = upsample };
}

/* The group norm takes its sums from the convolution where it can. */
static void record_conv(struct draw *d, int variant)
{
    static const struct {
        int height, width, in, out;
        bool upsample;
    } shapes[] = {
        { 203, 250, 64, 128, false }, { 70, 90, 96, 256, true }, { 99, 130, 48, 640, false },
        { 150, 301, 96, 96, false },  { 5, 7, 16, 384, false },
    };
    int width = shapes[variant].width, pixels = shapes[variant].height * width;
    int in = shapes[variant].in, out = shapes[variant].out, zoom = 1 + shapes[variant].upsample;
    val image = view_image(d->plan, input(d, pixels, in, 1), width);
    val add = view_image(d->plan, input(d, pixels * zoom * zoom, out, 1), width * zoom);
    val y = op_conv2d(d->plan, image, draw_conv(d, in, out, zoom == 2), add);
    struct group_norm norm = { 32, 1e-6f, draw_vector(d, out, 1), NULL, ACT_NONE };

    draw_name(d, "convolution of %d pixels from %d to %d, and group norm", pixels, in, out);
    output(d, op_group_norm(d->plan, y, norm));
}

/* The last lines of an image that passes 2^31 elements, less those of a band decoded alone. */
static void record_band(struct draw *d, int variant)
{
    enum { SIDE = 1024, BAND_LINES = 13, KEPT = 32 * 4 * SIDE };
    struct plan *p = d->plan;
    struct conv layers[3];
    val images[2] = { view_image(p, input(d, SIDE * SIDE, 8, 1), SIDE) };

    (void)variant;
    layers[0] = draw_conv(d, 8, 32, true);
    layers[1] = draw_conv(d, 32, 136, true);
    layers[2] = draw_conv(d, 136, 32, false);
    images[1] = view_rows(p, images[0], (SIDE - BAND_LINES) * SIDE, BAND_LINES * SIDE);
    for (int i = 0; i < 2; i++) {
        for (int layer = 0; layer < 3; layer++)
            images[i] = op_conv2d(p, images[i], layers[layer], (val){ 0 });
        images[i] = view_rows(p, images[i], images[i].rows - KEPT, KEPT);
    }
    draw_name(d, "a band of a huge image");
    d->slack = 2;
    output(d, op_join_rows(p, images, 2));
}

struct tile_case {
    void (*record)(struct draw *d, int variant);
    int variant;
    struct draw draw;
    val result;
    float *expected;
};

enum { MAX_CASES = 80 };
static struct tile_case cases[MAX_CASES];
static struct weight *weights[MAX_CASES * DRAW_MAX_WEIGHTS];
static struct weight_set set = { .weights = weights };
static struct pool pool;
static const char *only;

static void record(struct tile_case *c, const struct caps *caps, struct plan *plan)
{
    plan_begin(plan, caps);
    draw_begin(&c->draw, plan);
    c->record(&c->draw, c->variant);
    c->result = plan->ports[c->draw.ports_used - 1];
}

/* In place: to whole numbers for an i32 port, else to values that bf16 holds. */
static void prepare_input(val port, float *values)
{
    for (int i = 0; i < port.rows * port.cols; i++)
        if (port.dtype == DT_I32)
            memcpy(&values[i], &(int32_t){ values[i] }, sizeof(int32_t));
        else
            values[i] = bf16_to_float(bf16_from_float(values[i]));
}

static void add_case(void (*recorder)(struct draw *d, int variant), int variant)
{
    struct tile_case *c = &cases[set.blocks];
    struct plan plan;

    assert_true(set.blocks < MAX_CASES);
    *c = (struct tile_case){ recorder, variant, .draw = { .pool = &pool, .seed = set.blocks } };
    record(c, &(struct caps){ .activation = DT_F32 }, &plan);
    for (int port = 0; port < c->draw.ports_used - 1; port++)
        prepare_input(plan.ports[port], c->draw.inputs[port]);
    plan_release(&plan);
    for (int i = 0; i < c->draw.weight_count; i++) {
        weights[set.count] = c->draw.weights[i];
        weights[set.count]->block = set.blocks;
        weights[set.count]->id = set.count;
        set.count++;
    }
    set.blocks++;
}

/* A profiled run launches each node by itself, in one lane. */
static enum status run_alone(struct executor *executor, const struct plan *plan,
                             struct program *program, int port, const float *result,
                             struct error *err)
{
    size_t bytes = sizeof *result * plan->ports[port].rows * plan->ports[port].cols;
    struct pool own = { 0 };
    double *node_ms = must_alloc(&own, plan->node_count, sizeof *node_ms);
    void *again = must_alloc(&own, bytes, 1);
    enum status status = executor->run(executor, program, node_ms, err);

    if (status == ST_OK)
        status = executor->fetch(executor, program, port, again, err);
    if (status == ST_OK)
        status = executor->wait(executor, err);
    if (status == ST_OK && memcmp(result, again, bytes) != 0)
        status = fail(err, ST_INVALID, "its nodes give other bytes when each runs alone");
    pool_release(&own);
    return status;
}

static enum status run_plan(struct executor *executor, const struct plan *plan,
                            const struct draw *d, struct program **program, float *result,
                            struct error *err)
{
    struct admission admission = case_admission(d, &plan);
    uint64_t streamed_bytes;

    TRY(executor->admit(executor, &admission, &streamed_bytes, err));
    TRY(executor->compile(executor, plan, program, err));
    for (int port = 0; port < d->ports_used - 1; port++)
        TRY(executor->write(executor, *program, port, d->inputs[port], err));
    TRY(executor->run(executor, *program, NULL, err));
    TRY(executor->fetch(executor, *program, d->ports_used - 1, result, err));
    TRY(executor->wait(executor, err));
    return run_alone(executor, plan, *program, d->ports_used - 1, result, err);
}

static float *run_case(struct executor *executor, struct tile_case *c, struct pool *owner)
{
    float *result = must_alloc(owner, (size_t)c->result.rows * c->result.cols, sizeof *result);
    struct program *program = NULL;
    struct plan plan;
    struct error err;

    record(c, &executor->caps, &plan);
    enum status status = plan_finish(&plan, &err);
    if (status == ST_OK)
        status = run_plan(executor, &plan, &c->draw, &program, result, &err);
    if (program)
        executor->discard(executor, program);
    plan_release(&plan);
    if (status != ST_OK)
        fail_msg("%s: %s", c->draw.name, err.text);
    return result;
}

static struct executor *open_executor(struct executor_options options)
{
    struct executor *executor;
    struct error err;

    options = gpu_options(options);
    if (cuda_executor_open(&options, &set, &executor, &err) != ST_OK)
        fail_msg("%s", err.text);
    return executor;
}

static double worst_row(const struct tile_case *c, const float *got, int *which)
{
    int64_t rows = c->result.rows, cols = c->result.cols;
    double all = 0, worst = 0;

    for (int64_t i = 0; i < rows * cols; i++)
        all += c->expected[i] * c->expected[i];
    for (int row = 0; row < rows; row++) {
        double own = 0, squares = 0;

        for (int64_t i = row * cols; i < (row + 1) * cols; i++) {
            own += c->expected[i] * c->expected[i];
            squares += (got[i] - c->expected[i]) * (got[i] - c->expected[i]);
        }
        double error = isnan(squares) ? INFINITY : sqrt(squares / (own + all / rows));
        if (error > worst) {
            worst = error;
            *which = row;
        }
    }
    return worst;
}

static bool judge(const struct tile_case *c, const float *got, double tolerance)
{
    size_t half = (size_t)c->result.rows / 2 * c->result.cols;
    int row = 0;
    double error = worst_row(c, got, &row);
    bool differs = c->record == record_band && memcmp(got, got + half, half * sizeof *got) != 0;
    bool good = error <= tolerance * c->draw.slack && !differs;

    print_message("%s %s: %.1e in row %d%s\n", good ? "ok  " : "FAIL", c->draw.name, error, row,
                  differs ? "; the band's bytes differ" : "");
    return good;
}

/* 0 for a case that 8 bits leave as it is in bf16. */
static double tolerance_in(enum precision precision, const struct tile_case *c)
{
    if (precision == PRECISION_BF16)
        return BF16_TOLERANCE;
    if (c->record == record_product || c->record == record_rope || c->record == record_streams ||
        c->record == record_pairs)
        return precision == PRECISION_FP8 ? FP8_TOLERANCE : INT8_TOLERANCE;
    return c->record == record_conv || c->record == record_band ? 0 : INT8_SCORES_TOLERANCE;
}

static void agrees_with_f32(void **state)
{
    const struct executor_options *options = *state;
    bool fp8 = options->precision == PRECISION_FP8;
    struct cuda_probe probe;
    struct error err;
    int failures = 0, tried = 0;

    if (fp8 && cuda_probe(&probe, &err) == ST_OK && probe.cards[0].capability < 89)
        skip();
    struct executor *executor = open_executor(*options);
    for (struct tile_case *c = cases; c < cases + set.blocks; c++) {
        struct pool own = { 0 };
        double tolerance = tolerance_in(options->precision, c);
        bool wanted = c->expected && tolerance > 0;
        const float *got = wanted ? run_case(executor, c, &own) : NULL;

        tried += wanted;
        failures += got && !judge(c, got, tolerance);
        pool_release(&own);
    }
    executor->close(executor);
    assert_int_equal(failures, 0);
    if (!tried)
        skip();
}

/* Were cuDNN to refuse every shape, our kernel would run in silence, and give the same bytes. */
static void cudnn_takes_over_from_the_portable_kernel(void **state)
{
    struct cuda_probe probe;
    struct error err;
    const float *got[2];

    (void)state;
    assert_int_equal(cuda_probe(&probe, &err), ST_OK);
    if (!probe.cudnn_version || probe.cards[0].capability != 90)
        skip();
    for (struct tile_case *c = cases; c < cases + 2; c++) {
        if (!c->expected)
            skip();
        for (int without = 0; without < 2; without++) {
            struct executor *executor = open_executor((struct executor_options){
                .precision = PRECISION_BF16, .portable_kernels = true, .no_cudnn = without });

            got[without] = run_case(executor, c, &pool);
            executor->close(executor);
        }
        assert_true(judge(c, got[0], BF16_TOLERANCE));
        assert_true(memcmp(got[0], got[1], sizeof(float) * c->result.rows * c->result.cols) != 0);
    }
}

static int make_references(void **state)
{
    static const struct op_family families[] = {
        { record_attention, 7, true },  { record_product, 15, true },
        { record_rope, 6, true },       { record_conv, 5, true },
        { record_band, 1, true },       { record_attention_over, 16, true },
        { record_off_centre, 3, true }, { record_loud_keys, 1, true },
        { record_streams, 1, true },    { record_pairs, 10, true },
        { record_sink, 1, true },
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(families); i++)
        for (int variant = 0; variant < families[i].variants; variant++)
            add_case(families[i].record, variant);

    struct executor *executor =
        open_executor((struct executor_options){ .precision = PRECISION_F32 });
    int chosen = 0;
    for (struct tile_case *c = cases; c < cases + set.blocks; c++) {
        if (only && !strstr(c->draw.name, only))
            continue;
        c->expected = run_case(executor, c, &pool);
        chosen++;
    }
    executor->close(executor);
    if (!chosen)
        fail_msg("no case has such a name");
    return 0;
}

int main(int argc, char **argv)
{
    static struct executor_options options[] = {
        { .precision = PRECISION_BF16 },
        { .precision = PRECISION_FP8 },
        { .precision = PRECISION_BF16, .portable_kernels = true, .no_cudnn = true },
        { .precision = PRECISION_INT8 },
        { .precision = PRECISION_INT8, .portable_kernels = true },
    };
    const struct CMUnitTest tests[] = {
        { "bf16_agrees_with_f32", agrees_with_f32, .initial_state = &options[0] },
        { "fp8_agrees_with_f32", agrees_with_f32, .initial_state = &options[1] },
        { "portable_kernels_agree_with_f32", agrees_with_f32, .initial_state = &options[2] },
        { "int8_agrees_with_f32", agrees_with_f32, .initial_state = &options[3] },
        { "portable_int8_agrees_with_f32", agrees_with_f32, .initial_state = &options[4] },
        cmocka_unit_test(cudnn_takes_over_from_the_portable_kernel),
    };

    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    only = argc > 2 ? argv[2] : NULL;
    int failures = cmocka_run_group_tests(tests, make_references, NULL);

    pool_release(&pool);
    return failures;
}
