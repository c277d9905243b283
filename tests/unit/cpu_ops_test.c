/* Every kernel set that this processor runs, against the ops' scalar definitions. */
#include "base/half.h"
#include "kernels/cpu/kernels.h"
#include "tests/support/op_cases.h"
#include "tests/support/testing.h"

static const struct cpu_kernels *chosen;
static bool large; /* with --large: real widths too, and a line for each case */

static enum status open_chosen(const struct executor_options *options,
                               const struct weight_set *weights, struct executor **out,
                               struct error *err)
{
    (void)weights;
    return cpu_executor_open_with(chosen, options, out, err);
}

static uint64_t passing_digest(const struct cpu_kernels *kernels, int threads)
{
    uint64_t digest;
    chosen = kernels;
    print_message("%s, %d threads\n", kernels->name, threads);
    struct op_harness harness = { .open = open_chosen,
                                  .options = { .threads = threads },
                                  .large = large,
                                  .chains = 10,
                                  .quiet = !large,
                                  .digest = &digest };
    assert_int_equal(op_cases_run(&harness), 0);
    return digest;
}

static void every_set_agrees_with_the_definitions_at_any_thread_count(void **state)
{
    (void)state;
    const struct cpu_kernels *sets[CPU_MAX_KERNEL_SETS];
    int count = cpu_kernel_sets(sets);
    assert_int_equal(passing_digest(sets[0], 1), passing_digest(sets[0], 5));
    for (int i = 1; i < count; i++)
        passing_digest(sets[i], 2);
}

/* kernels.h's bf16 product, spelt out. */
static void multiply_bf16(const struct product *p)
{
    for (int row = 0; row < p->rows; row++) {
        for (int col = 0; col < p->cols; col++) {
            float *out = &p->sums[row * p->sum_stride + col], sum = p->accumulate ? *out : 0;
            const uint16_t *right =
                (const uint16_t *)(p->right + col / PANEL_COLS * p->panel_bytes) +
                col % PANEL_COLS * 2;
            for (int step = 0; step < p->planes * p->tap_count; step++) {
                const uint16_t *left =
                    (const uint16_t *)(p->left + step / p->tap_count * p->plane_bytes +
                                       p->taps[step % p->tap_count] + row * STEP_BYTES);
                for (int i = 0; i < STEP_BYTES / 2; i += 2, right += STEP_BYTES / 2)
                    sum += bf16_to_float(left[i]) * bf16_to_float(right[0]) +
                           bf16_to_float(left[i + 1]) * bf16_to_float(right[1]);
            }
            *out = sum;
        }
    }
}

static void bf16_packing_and_rows_agree_on_any_processor(void **state)
{
    (void)state;
    const struct cpu_kernels *sets[CPU_MAX_KERNEL_SETS];
    cpu_kernel_sets(sets);
    if (sets[0]->operand == DT_BF16)
        skip(); /* the real thing has been through the cases */
    struct cpu_kernels emulated = *sets[0];
    emulated.name = "emulated bf16";
    emulated.operand = DT_BF16;
    emulated.multiply = multiply_bf16;
    emulated.tile_rows = 32;
    passing_digest(&emulated, 2);
}

static void random_chains_survive_fusion_and_arena_packing(void **state)
{
    (void)state;
    struct op_harness harness = { .open = cpu_executor_open,
                                  .options = { .precision = PRECISION_F32, .threads = 1 },
                                  .only = "chain",
                                  .chains = 500,
                                  .quiet = true };
    assert_int_equal(op_cases_run(&harness), 0);
}

int main(int argc, char **argv)
{
    large = argc > 1 && strcmp(argv[1], "--large") == 0;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_set_agrees_with_the_definitions_at_any_thread_count),
        cmocka_unit_test(bf16_packing_and_rows_agree_on_any_processor),
        cmocka_unit_test(random_chains_survive_fusion_and_arena_packing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
