#include "worker/models/style.h"

void style_read_scheduler(struct loader *l, struct sampling_style *style)
{
    struct config c = { package_scheduler(l->package), "the scheduler's config", &l->error };

    if (!c.json)
        return;
    config_only(c, "_class_name", "\"FlowMatchEulerDiscreteScheduler\"");
    config_only(c, "num_train_timesteps", "1000");
    config_only(c, "invert_sigmas", "false");
    config_only(c, "stochastic_sampling", "false");
    config_only(c, "use_beta_sigmas", "false");
    config_only(c, "use_exponential_sigmas", "false");
    config_only(c, "use_karras_sigmas", "false");

    style->shift = config_real(c, "shift", 1, 1e-3, 1e3);
    style->terminal = config_real(c, "shift_terminal", 0, 0, 0.999);
    style->dynamic = config_bool(c, "use_dynamic_shifting", false);
    if (!style->dynamic)
        return;
    config_only(c, "time_shift_type", "\"exponential\"");
    style->base_shift = config_real(c, "base_shift", 0.5, -10, 10);
    style->max_shift = config_real(c, "max_shift", 1.15, -10, 10);
    style->base_patches = config_int(c, "base_image_seq_len", 256, 1, 1 << 24);
    style->max_patches = config_int(c, "max_image_seq_len", 4096, 1, 1 << 24);
    if (style->base_patches == style->max_patches)
        config_fail(c, "the settings \"base_image_seq_len\" and \"max_image_seq_len\" must differ");
}

void style_read_defaults(struct loader *l, struct sampling_style *style)
{
    struct config c = { package_defaults(l->package), "the model's defaults", &l->error };

    style->steps = config_int(c, "steps", style->steps, 1, 1000);
    style->guidance = config_real(c, "guidance", style->guidance, 0, 100);
    style->width = config_int(c, "width", style->width, 1, 1 << 14);
    style->height = config_int(c, "height", style->height, 1, 1 << 14);
}
