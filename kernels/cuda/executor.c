#include "kernels/plan/executor.h"

enum status cuda_executor_open(const struct executor_options *options,
                               const struct weight_set *weights, struct executor **out,
                               struct error *err)
{
    (void)options, (void)weights, (void)out;
    return fail(err, ST_NO_DRIVER, "the CUDA executor is not written yet");
}

enum status cuda_survey(struct cuda_survey *out, struct error *err)
{
    *out = (struct cuda_survey){ 0 };
    return fail(err, ST_NO_DRIVER, "the CUDA executor is not written yet");
}
