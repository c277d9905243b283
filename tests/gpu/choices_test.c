/* Which kernels plans get on Hopper. Nothing is launched, so `make test` runs this on the fake
 * card.
 */
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "kernels/cuda/runtime/executor.h"
#include "kernels/proof/trial.h"
#include "tests/gpu/options.h"
#include "tests/support/testing.h"
#include "worker/stages/dit_plans.h"
#include "worker/stages/stage.h"

static const enum precision precisions[] = { PRECISION_BF16, PRECISION_FP8, PRECISION_INT8 };
static struct error err;

static void succeed(enum status status)
{
    if (status != ST_OK)
        fail_msg("%s", err.text);
}

/* NULL on another card. */
static struct cuda_executor *open_hopper(enum precision precision, const struct weight_set *set)
{
    struct executor_options options = { .precision = precision, .no_cudnn = true };
    struct cuda_probe probe;
    struct executor *executor;

    succeed(cuda_probe(&probe, &err));
    if (probe.cards[0].capability != 90)
        return NULL;
    options = gpu_options(options);
    succeed(cuda_executor_open(&options, set, &executor, &err));
    return (struct cuda_executor *)executor;
}

struct sighting {
    const char *source, *kind; /* NULL for any kind */
    bool seen;
};

static void note_kind(void *context, const char *source, const char *kind)
{
    for (struct sighting *each = context; each->source; each++)
        each->seen |= !strcmp(source, each->source) && (!each->kind || !strcmp(kind, each->kind));
}

/* A dry run of the cases that have the word. The proof runs a case for every kind that it shows.
 * `wanted` ends at one without a source. */
static void survey(const char *word, enum precision precision, struct sighting *wanted)
{
    struct pool pool = { 0 };
    struct weight_set set;
    struct op_case *cases;

    succeed(cases_collect(&(struct case_choice){ .only = word, .large = true }, &pool, &cases, &set,
                          &err));
    struct cuda_executor *cuda = open_hopper(precision, &set);
    if (!cuda) {
        pool_release(&pool);
        skip();
        return;
    }
    cuda->card.observer = note_kind;
    cuda->card.observer_context = wanted;
    for (struct op_case *c = cases; c < cases + set.blocks; c++) {
        struct plan plan;
        const struct plan *list[] = { &plan };

        case_record(c, &cuda->base.caps, &plan);
        succeed(plan_finish(&plan, &err));
        struct admission admission = case_admission(&c->draw, list);
        succeed(cuda_rehearse(cuda, &admission, &err));
        plan_release(&plan);
    }
    cuda->base.close(&cuda->base);
    pool_release(&pool);
}

static void the_proof_has_a_case_for_each_path_of_the_product(void **state)
{
    static const char *const paths[] = { "glu", "rope", "pair", "whole wave", "residual" };

    (void)state;
    for (size_t p = 0; p < COUNT_OF(precisions); p++) {
        struct sighting wanted[COUNT_OF(paths) + 1] = { 0 };

        for (size_t i = 0; i < COUNT_OF(paths); i++)
            wanted[i] = (struct sighting){ "hopper_product.cu", .kind = paths[i] };
        survey("linear", precisions[p], wanted);
        for (size_t i = 0; i < COUNT_OF(paths); i++)
            if (!wanted[i].seen)
                fail_msg("no case takes the path \"%s\" in precision %d", paths[i], precisions[p]);
    }
}

static void attention_is_rounded_no_further_than_its_precision_allows(void **state)
{
    (void)state;
    for (size_t p = 0; p < COUNT_OF(precisions); p++) {
        struct sighting wanted[] = { { .source = "attention_codes.cu" },
                                     { .source = "hopper_flash_fp8.cu" },
                                     { 0 } };

        survey("attention", precisions[p], wanted);
        assert_int_equal(wanted[0].seen, precisions[p] != PRECISION_BF16);
        assert_int_equal(wanted[1].seen, precisions[p] == PRECISION_FP8);
    }
}

/* Adds to ways[id] a bit for each way in which the plan rounds a product with that weight. */
static void note_ways(const struct cuda_executor *cuda, const struct dit *dit,
                      const struct dit_shape *shape, unsigned *ways)
{
    struct recipe recipe = forward_recipe(dit, shape);
    struct plan plan;

    succeed(recipe_plan(&recipe, &cuda->base.caps, &plan, &err));
    for (const struct node *node = plan.nodes; node < plan.nodes + plan.node_count; node++) {
        if (node->op != OP_LINEAR)
            continue;
        succeed(linear_op.check(&cuda->card, &plan, node, &err));
        assert_true(!node->leads_pair || hopper_product_pairs(&cuda->card, &plan, node, node + 1));
        bool fused = node->as.linear.glu || node->as.linear.act || node->in[LINEAR_TABLE].buffer;
        ways[node->as.linear.layer.weight->id] |=
            1U << (hopper_product_takes(&cuda->card, &plan, node) + 2 * fused +
                   4 * !!node->in[LINEAR_ADD].buffer);
    }
    plan_release(&plan);
}

/* With `more`, the pass also has a reference or a ControlNet, if the model takes one. */
static void compare_ways(const struct cuda_executor *cuda, const struct dit *dit, int side,
                         int tokens, bool more)
{
    int cells = side / dit->latent_scale, count = dit->weights.count;
    unsigned *pair = calloc(2 * count, sizeof *pair), *alone = pair + count;
    struct dit_shape shape = { cells,
                               cells,
                               2,
                               .tokens = { tokens, 8 },
                               .reference_rows = more && dit->references.max_count ? 77 : 0,
                               .controlled = more && dit->control_channels };

    assert_non_null(pair);
    note_ways(cuda, dit, &shape, pair);
    shape.prompts = 1;
    for (int i = 0; i < 2; i++) {
        shape.tokens[0] = i ? 8 : tokens;
        shape.tokens[1] = 0;
        note_ways(cuda, dit, &shape, alone);
    }
    for (int id = 0; id < count; id++)
        if (pair[id] != alone[id])
            fail_msg("%s differs at a side of %d, with %d tokens",
                     dit->weights.weights[id]->part[0].name, side, tokens);
    free(pair);
}

/* Or --split-guidance would change the picture. */
static void a_prompt_is_rounded_alike_alone_and_in_a_guided_pair(void **state)
{
    static const int sides[] = { 256, 384, 1024 };
    struct package *package;
    struct cuda_executor *cuda;
    struct stage *stage;

    succeed(package_open(*state, &package, &err));
    succeed(stage_open(BULKHEAD__STAGE__STAGE_DIT, package, &stage, &err));
    const struct dit *dit = stage->largest_plan(stage, 1024, 1024).model;
    for (size_t p = 0;
         p < COUNT_OF(precisions) && (cuda = open_hopper(precisions[p], &dit->weights)); p++) {
        for (size_t i = 0; i < 4 * COUNT_OF(sides); i++)
            compare_ways(cuda, dit, sides[i / 4], i & 1 ? 600 : 45, i & 2);
        cuda->base.close(&cuda->base);
    }
    stage->close(stage);
    package_close(package);
    if (!cuda)
        skip();
}

int main(void)
{
    static struct package_source sources[] = {
        { "random:z-image", .controlnet = "random:2.1" },
        { .model = "random:lumina2" },
        { .model = "random:qwen-image-edit" },
        { .model = "random:qwen-image-2.1" },
        { .model = "random:flux2-klein" },
        { .model = "random:flux3-klein" },
        { .model = "random:krea2" },
        { .model = "random:moss-image" },
    };
    struct CMUnitTest tests[2 + COUNT_OF(sources)] = {
        cmocka_unit_test(the_proof_has_a_case_for_each_path_of_the_product),
        cmocka_unit_test(attention_is_rounded_no_further_than_its_precision_allows),
    };

    for (size_t i = 0; i < COUNT_OF(sources); i++)
        tests[2 + i] = (struct CMUnitTest){ sources[i].model,
                                            a_prompt_is_rounded_alike_alone_and_in_a_guided_pair,
                                            .initial_state = &sources[i] };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
