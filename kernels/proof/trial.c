#include "kernels/proof/trial.h"

#include <math.h>
#include <string.h>

#include "base/half.h"

/* Of the error's root mean square over the result's, by the narrowest type that a plan uses. One
 * rounding costs 0.0017 in bf16, 0.009 in int8 and 0.027 in fp8, and a product rounds both
 * operands. */
#define F32_TOLERANCE 4e-6
#define BF16_TOLERANCE 6e-3
#define INT8_TOLERANCE 1.8e-2
#define INT8_SCORES_TOLERANCE 2.4e-2 /* the cases' scores have a deviation of 2 */
#define FP8_TOLERANCE 5e-2
/* No one value may be off by more than this many tolerances of its own size plus the usual one. */
#define OUTLIER_TOLERANCES 10

/* A family is seeded by its place in the list, so new ones go last. The caller's own keep one seed:
 * a few draws of a long chain magnify bf16's roundings past any fair tolerance. */
enum { MORE_SEED = 19 };

void case_record(struct op_case *c, const struct caps *caps, struct plan *plan)
{
    plan_begin(plan, caps);
    draw_begin(&c->draw, plan);
    c->record(&c->draw, c->variant);
}

static bool record_first(struct op_case *c, struct plan *plan)
{
    jmp_buf no_memory;

    c->draw.no_memory = &no_memory;
    if (setjmp(no_memory)) {
        c->draw.no_memory = NULL;
        return false;
    }
    case_record(c, &(struct caps){ .activation = DT_F32 }, plan);
    c->draw.no_memory = NULL;
    return true;
}

static enum status add_case(struct op_case *c, const char *only, struct weight_set *set,
                            struct error *err)
{
    struct plan plan;
    bool recorded = record_first(c, &plan);

    plan_release(&plan);
    if (!recorded)
        return fail_no_memory(err);
    if (only && !strstr(c->draw.name, only))
        return ST_OK;
    for (int w = 0; w < c->draw.weight_count; w++) {
        c->draw.weights[w]->id = set->count;
        c->draw.weights[w]->block = set->blocks;
        set->weights[set->count++] = c->draw.weights[w];
    }
    set->blocks++;
    return ST_OK;
}

enum status cases_collect(const struct case_choice *choice, struct pool *pool, struct op_case **out,
                          struct weight_set *set, struct error *err)
{
    size_t most = choice->more.variants;

    for (int i = 0; i < op_family_count; i++)
        most += op_families[i].variants;
    struct op_case *cases = *out = pool_alloc(pool, most, sizeof *cases);
    *set = (struct weight_set){ .weights = pool_alloc(pool, most * DRAW_MAX_WEIGHTS,
                                                      sizeof *set->weights) };
    if (!cases || !set->weights)
        return fail_no_memory(err);
    for (int i = 0; i <= op_family_count; i++) {
        struct op_family family = i < op_family_count ? op_families[i] : choice->more;
        uint64_t seed = i < op_family_count ? i + 1 : MORE_SEED;
        for (int variant = 0; variant < family.variants && (choice->large || !family.large);
             variant++) {
            struct op_case *c = &cases[set->blocks];
            *c = (struct op_case){ family.record,
                                   variant,
                                   { .pool = pool, .seed = seed << 32 | variant } };
            TRY(add_case(c, choice->only, set, err));
        }
    }
    return ST_OK;
}

struct admission case_admission(const struct draw *d, const struct plan *const *plan)
{
    return (struct admission){
        .plans = plan,
        .plan_count = 1,
        .patches = d->patches,
        .patch_count = d->patch_count,
        .patches_id = d->patch_count ? d->seed : 0,
    };
}

enum status case_compile(const struct draw *d, struct executor *executor, const struct plan *plan,
                         struct program **out, struct error *err)
{
    struct admission admission = case_admission(d, &plan);
    uint64_t streamed_bytes;

    TRY(executor->admit(executor, &admission, &streamed_bytes, err));
    return executor->compile(executor, plan, out, err);
}

enum status case_run(const struct draw *d, struct executor *executor, struct program *program,
                     void *const *from, void *const *to, struct error *err)
{
    for (int port = 0; port < d->ports_used; port++)
        TRY(executor->write(executor, program, port, from[port], err));
    TRY(executor->run(executor, program, NULL, err));
    for (int port = 0; port < d->ports_used; port++)
        TRY(executor->fetch(executor, program, port, to[port], err));
    return executor->wait(executor, err);
}

size_t port_bytes(val x)
{
    return (size_t)x.rows * x.cols * dtype_bytes(x.dtype);
}

double port_value(val x, const void *bytes, size_t index)
{
    switch (x.dtype) {
    case DT_BF16:
        return bf16_to_float(((const uint16_t *)bytes)[index]);
    case DT_U8:
        return ((const uint8_t *)bytes)[index];
    case DT_I32:
        return ((const int32_t *)bytes)[index];
    default:
        return ((const float *)bytes)[index];
    }
}

void port_fill(val x, const float *values, void *bytes)
{
    memset(bytes, 0xff, port_bytes(x));
    for (int i = 0; values && i < x.rows * x.cols; i++) {
        if (x.dtype == DT_BF16)
            ((uint16_t *)bytes)[i] = bf16_from_float(values[i]);
        else if (x.dtype == DT_I32)
            ((int32_t *)bytes)[i] = values[i];
        else
            ((float *)bytes)[i] = values[i];
    }
}

static double tolerance_of(const struct plan *plan)
{
    double tolerance = F32_TOLERANCE;
    for (int i = 0; i < plan->node_count; i++) {
        const struct node *node = &plan->nodes[i];
        if (node->in[0].dtype == DT_F8_E4M3)
            return FP8_TOLERANCE;
        if (node->in[0].dtype == DT_I8)
            return INT8_TOLERANCE;
        if (node->op == OP_ATTENTION && plan->caps.quantised && !node->in[ATTEND_RANGES].buffer &&
            node->in[ATTEND_KV].rows >= INT8_SCORES_MIN_KEYS)
            return plan->caps.quantised == DT_I8 ? INT8_SCORES_TOLERANCE : FP8_TOLERANCE;
        if (node->out.dtype == DT_BF16 || node->sum.dtype == DT_BF16 ||
            (node_flops(node) > 0 && plan->caps.activation == DT_BF16))
            tolerance = BF16_TOLERANCE;
    }
    return tolerance;
}

double case_tolerance(const struct draw *d, const struct plan *plan)
{
    return tolerance_of(plan) * d->slack;
}

enum status port_compare(val x, const void *got, const double *expected, struct distance *distance,
                         struct error *err)
{
    int count = x.rows * x.cols, worst = 0;
    double squares = 0, error_squares = 0, outlier = 0;
    for (int i = 0; i < count; i++)
        squares += expected[i] * expected[i];
    double usual = sqrt(squares / count) + 1e-30;
    for (int i = 0; i < count; i++) {
        double error = fabs(port_value(x, got, i) - expected[i]);
        error = isnan(error) ? INFINITY : error;
        error_squares += error * error;
        if (error / (usual + fabs(expected[i])) > outlier) {
            outlier = error / (usual + fabs(expected[i]));
            worst = i;
        }
    }
    double error = sqrt(error_squares / count) / usual;
    distance->error = fmax(distance->error, error);
    distance->outlier = fmax(distance->outlier, outlier);
    double allowed = x.dtype == DT_U8 || x.dtype == DT_I32 ? 0 : distance->tolerance;
    /* A handful of values has no average to speak of. */
    if ((error <= allowed || count < 16) && outlier <= OUTLIER_TOLERANCES * allowed)
        return ST_OK;
    return fail(err, ST_INVALID, "[%d, %d] is %g, not %g", worst / x.cols, worst % x.cols,
                port_value(x, got, worst), expected[worst]);
}
