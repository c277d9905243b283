/* Configs of DiTs and text encoders, from their tensors. */
#include <stdio.h>
#include <string.h>

#include "base/size.h"
#include "worker/weights/inference.h"
#include "worker/weights/names.h"

enum { ROPE_AXES = 3, PATCH_CELLS = 4 };

/* The widths of the position axes add up to a head. A head of another size than the published
 * one is shared out in the published proportions. */
static void assume_axes(struct inference *in, const char *key, int64_t head_size)
{
    const json_t *axes = infer_assume(in, key);
    int64_t widths[ROPE_AXES], sum = 0;

    for (int i = 0; i < ROPE_AXES; i++)
        sum += widths[i] = (uint16_t)json_integer_value(json_array_get(axes, i));
    if (sum == head_size)
        return;
    if (infer_hinted(in, key))
        infer_fail(in, "the position axes of heads of this size");
    infer_set(in, key, json_array());
    for (int i = 0; i < ROPE_AXES; i++) {
        int64_t pairs = infer_ratio(in, widths[i] * head_size, 2 * sum, "the position axes");
        infer_append(in, key, json_integer(2 * pairs));
    }
}

static int64_t count_heads(struct inference *in, const char *projection, int64_t head_size)
{
    return infer_ratio(in, infer_dim(in, 0, "layers.0.%s.weight", projection), head_size,
                       "the number of heads");
}

static int64_t patch_channels(struct inference *in, const char *name, int axis)
{
    return infer_ratio(in, infer_dim(in, axis, "%s", name), PATCH_CELLS, "the latent's channels");
}

static void infer_z_image(struct inference *in)
{
    int64_t head_size = infer_dim(in, 0, "layers.0.attention.norm_q.weight");

    infer_size(in, "dim", infer_dim(in, 0, "all_x_embedder.2-1.weight"));
    infer_size(in, "in_channels", patch_channels(in, "all_x_embedder.2-1.weight", 1));
    infer_size(in, "cap_feat_dim", infer_dim(in, 1, "cap_embedder.1.weight"));
    infer_size(in, "n_heads", count_heads(in, "attention.to_q", head_size));
    infer_size(in, "n_kv_heads", count_heads(in, "attention.to_k", head_size));
    infer_size(in, "n_layers", tensors_count_blocks(in->tensors, "layers"));
    infer_size(in, "n_refiner_layers", tensors_count_blocks(in->tensors, "noise_refiner"));
    assume_axes(in, "axes_dims", head_size);
    infer_assume(in, "axes_lens");
    infer_assume(in, "rope_theta");
    infer_assume(in, "norm_eps");
    infer_assume(in, "t_scale");
}

static void infer_lumina2(struct inference *in)
{
    int64_t head_size = infer_dim(in, 0, "layers.0.attn.norm_q.weight");
    int64_t width = infer_dim(in, 0, "x_embedder.weight");
    int64_t hidden = infer_dim(in, 0, "layers.0.feed_forward.linear_1.weight");

    infer_size(in, "hidden_size", width);
    infer_size(in, "in_channels", patch_channels(in, "x_embedder.weight", 1));
    infer_size(in, "cap_feat_dim",
               infer_dim(in, 1, "time_caption_embed.caption_embedder.1.weight"));
    infer_size(in, "num_attention_heads", count_heads(in, "attn.to_q", head_size));
    infer_size(in, "num_kv_heads", count_heads(in, "attn.to_k", head_size));
    infer_size(in, "num_layers", tensors_count_blocks(in->tensors, "layers"));
    infer_size(in, "num_refiner_layers", tensors_count_blocks(in->tensors, "noise_refiner"));
    /* The feed-forward width is 4 * width * multiplier, rounded up to `multiple_of`. */
    infer_size(in, "multiple_of", hidden);
    if (hidden < 4 * width)
        infer_set(in, "ffn_dim_multiplier", json_real((double)hidden / (8 * width)));
    assume_axes(in, "axes_dim_rope", head_size);
    infer_assume(in, "axes_lens");
    infer_assume(in, "norm_eps");
    if (infer_hinted(in, "sample_size"))
        infer_assume(in, "sample_size");
}

static void infer_qwen_image(struct inference *in)
{
    int64_t head_size = infer_dim(in, 0, "transformer_blocks.0.attn.norm_q.weight");

    infer_size(in, "attention_head_dim", head_size);
    infer_size(
        in, "num_attention_heads",
        infer_ratio(in, infer_dim(in, 0, "img_in.weight"), head_size, "the number of heads"));
    infer_size(in, "in_channels", infer_dim(in, 1, "img_in.weight"));
    infer_size(in, "out_channels", patch_channels(in, "proj_out.weight", 0));
    infer_size(in, "joint_attention_dim", infer_dim(in, 1, "txt_in.weight"));
    infer_size(in, "num_layers", tensors_count_blocks(in->tensors, "transformer_blocks"));
    assume_axes(in, "axes_dims_rope", head_size);
}

static void infer_dit(struct inference *in)
{
    static void (*const infer[FAMILY_COUNT])(struct inference *) = { infer_z_image, infer_lumina2,
                                                                     infer_qwen_image };
    enum family family = names_dit_family(in->tensors);

    infer_start(in, published_models[family].config[COMPONENT_DIT]);
    infer[family](in);
}

/* GGUF's metadata describes the file itself, so it overrides the hint. */
static enum status add_gguf_hints(struct inference *in, const struct weight_file *file)
{
    static const char *const keys[][2] = {
        { "attention.head_count", "num_attention_heads" },
        { "attention.layer_norm_rms_epsilon", "rms_norm_eps" },
        { "attention.sliding_window", "sliding_window" },
        { "attn_logit_softcapping", "attn_logit_softcapping" },
        { "block_count", "block_count" },
        { "rope.freq_base", "rope_theta" },
    };
    const char *architecture =
        json_string_value(json_object_get(file->metadata, "general.architecture"));
    json_t *hint = json_object();

    TRY(arena_keep_json(in->component->arena, hint, in->err));
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        char key[TENSOR_MAX_NAME];

        snprintf(key, sizeof key, "%s.%s", architecture ? architecture : "", keys[i][0]);

        json_t *value = json_object_get(file->metadata, key);
        if (!json_is_number(value))
            value = infer_hinted(in, keys[i][1]);
        if (value && json_object_set(hint, keys[i][1], value) != 0)
            return fail_no_memory(in->err);
    }

    json_t *scalar = infer_hinted(in, "query_pre_attn_scalar");
    if (scalar && json_object_set(hint, "query_pre_attn_scalar", scalar) != 0)
        return fail_no_memory(in->err);
    in->hint = hint;
    return ST_OK;
}

static int64_t text_head_size(struct inference *in)
{
    int64_t heads = json_integer_value(infer_hinted(in, "num_attention_heads"));

    if (tensors_find(in->tensors, "layers.0.self_attn.q_norm.weight"))
        return infer_dim(in, 0, "layers.0.self_attn.q_norm.weight");
    if (heads > 0)
        return infer_ratio(in, infer_dim(in, 0, "layers.0.self_attn.q_proj.weight"), heads,
                           "the size of a head");
    return json_integer_value(infer_assume(in, "head_dim"));
}

static void infer_decoder(struct inference *in, enum family family)
{
    int64_t head_size = text_head_size(in);
    int64_t stated_layers = json_integer_value(infer_hinted(in, "block_count"));

    infer_size(in, "head_dim", head_size);
    infer_size(in, "vocab_size", infer_dim(in, 0, "embed_tokens.weight"));
    infer_size(in, "hidden_size", infer_dim(in, 1, "embed_tokens.weight"));
    infer_size(in, "intermediate_size", infer_dim(in, 0, "layers.0.mlp.up_proj.weight"));
    infer_size(in, "num_attention_heads", count_heads(in, "self_attn.q_proj", head_size));
    infer_size(in, "num_key_value_heads", count_heads(in, "self_attn.k_proj", head_size));
    infer_size(in, "num_hidden_layers",
               stated_layers > 0 ? stated_layers : tensors_count_blocks(in->tensors, "layers"));
    /* The final norm shows that no layers were cut from the end. */
    if (stated_layers <= 0 && !infer_hinted(in, "final_norm"))
        infer_dim(in, 0, "norm.weight");
    infer_assume(in, "rope_theta");
    infer_assume(in, "rms_norm_eps");
    if (family != FAMILY_LUMINA2)
        return;
    infer_size(in, "query_pre_attn_scalar", head_size);
    infer_assume(in, "query_pre_attn_scalar");
    infer_assume(in, "attn_logit_softcapping");
    infer_assume(in, "sliding_window");
}

static enum status infer_text_encoder(struct inference *in, const struct weight_file *file)
{
    bool head_norms = tensors_find(in->tensors, "layers.0.self_attn.q_norm.weight");
    bool four_norms = tensors_find(in->tensors, "layers.0.pre_feedforward_layernorm.weight");
    bool biases = tensors_find(in->tensors, "layers.0.self_attn.q_proj.bias");
    enum family family = head_norms   ? FAMILY_Z_IMAGE
                         : four_norms ? FAMILY_LUMINA2
                                      : FAMILY_QWEN_IMAGE;

    if (head_norms + four_norms + biases != 1)
        return fail(in->err, ST_INVALID,
                    "%s holds a text encoder that is not Qwen3, Qwen2.5-VL or Gemma 2", file->path);
    infer_start(in, published_models[family].config[COMPONENT_TEXT_ENCODER]);
    if (strcmp(file->format, "gguf") == 0)
        TRY(add_gguf_hints(in, file));
    infer_decoder(in, family);
    return ST_OK;
}

enum status geometry_infer(struct component *component, const struct weight_file *file,
                           const json_t *hint, struct error *err)
{
    struct inference in = {
        .component = component, .tensors = &component->tensors, .hint = hint, .err = err
    };

    if (component->kind == COMPONENT_TEXT_ENCODER)
        TRY(infer_text_encoder(&in, file));
    else if (component->kind == COMPONENT_DIT)
        infer_dit(&in);
    else
        infer_vae(&in);
    return infer_finish(&in);
}
