#include "worker/weights/names.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

/* In a name that starts with `scope`, the first `from` becomes `to`. A `from` without a leading
 * dot matches only at the name's start. A table's rules apply one after another. */
struct rule {
    const char *from, *to, *scope;
};

static const struct rule z_image_rules[] = {
    { ".attention.qkv.", ".attention.to_qkv.", "" },
    { ".attention.out.", ".attention.to_out.0.", "" },
    { ".attention.q_norm.", ".attention.norm_q.", "" },
    { ".attention.k_norm.", ".attention.norm_k.", "" },
    { "x_embedder.", "all_x_embedder.2-1.", "" },
    { "final_layer.", "all_final_layer.2-1.", "" },
    { 0 },
};

static const struct rule lumina2_rules[] = {
    { ".attention_norm1.", ".norm1.", "context_refiner." },
    { ".attention_norm1.", ".norm1.norm.", "" },
    { ".attention_norm2.", ".norm2.", "" },
    { ".attention.", ".attn.", "" },
    { ".attn.qkv.", ".attn.to_qkv.", "" },
    { ".attn.out.", ".attn.to_out.0.", "" },
    { ".attn.q_norm.", ".attn.norm_q.", "" },
    { ".attn.k_norm.", ".attn.norm_k.", "" },
    { ".feed_forward.w", ".feed_forward.linear_", "" },
    { "final_layer.adaLN_modulation.1.", "norm_out.linear_1.", "" },
    { "final_layer.linear.", "norm_out.linear_2.", "" },
    { ".adaLN_modulation.1.", ".norm1.linear.", "" },
    { "t_embedder.mlp.0.", "time_caption_embed.timestep_embedder.linear_1.", "" },
    { "t_embedder.mlp.2.", "time_caption_embed.timestep_embedder.linear_2.", "" },
    { "cap_embedder.", "time_caption_embed.caption_embedder.", "" },
    { 0 },
};

static const struct rule llama_cpp_rules[] = {
    { "token_embd.", "embed_tokens.", "" },
    { "output_norm.", "norm.", "" },
    { "blk.", "layers.", "" },
    { ".attn_norm.", ".input_layernorm.", "" },
    { ".attn_q_norm.", ".self_attn.q_norm.", "" },
    { ".attn_k_norm.", ".self_attn.k_norm.", "" },
    { ".attn_q.", ".self_attn.q_proj.", "" },
    { ".attn_k.", ".self_attn.k_proj.", "" },
    { ".attn_v.", ".self_attn.v_proj.", "" },
    { ".attn_output.", ".self_attn.o_proj.", "" },
    { ".ffn_norm.", ".post_attention_layernorm.", "" },
    { ".ffn_gate.", ".mlp.gate_proj.", "" },
    { ".ffn_up.", ".mlp.up_proj.", "" },
    { ".ffn_down.", ".mlp.down_proj.", "" },
    { 0 },
};

/* These come before llama.cpp's others. */
static const struct rule gemma_rules[] = {
    { ".ffn_norm.", ".pre_feedforward_layernorm.", "" },
    { ".post_attention_norm.", ".post_attention_layernorm.", "" },
    { ".post_ffw_norm.", ".post_feedforward_layernorm.", "" },
    { 0 },
};

/* Early versions of diffusers. */
static const struct rule old_attention_rules[] = {
    { ".attentions.0.query.", ".attentions.0.to_q.", "" },
    { ".attentions.0.key.", ".attentions.0.to_k.", "" },
    { ".attentions.0.value.", ".attentions.0.to_v.", "" },
    { ".attentions.0.proj_attn.", ".attentions.0.to_out.0.", "" },
    { 0 },
};

static const struct rule ldm_rules[] = {
    { ".mid.block_1.", ".mid_block.resnets.0.", "" },
    { ".mid.block_2.", ".mid_block.resnets.1.", "" },
    { ".mid.attn_1.norm.", ".mid_block.attentions.0.group_norm.", "" },
    { ".mid.attn_1.proj_out.", ".mid_block.attentions.0.to_out.0.", "" },
    { ".mid.attn_1.", ".mid_block.attentions.0.to_", "" },
    { ".down.", ".down_blocks.", "" },
    { ".block.", ".resnets.", "" },
    { ".downsample.", ".downsamplers.0.", "" },
    { ".upsample.", ".upsamplers.0.", "" },
    { ".nin_shortcut.", ".conv_shortcut.", "" },
    { ".norm_out.", ".conv_norm_out.", "" },
    { "encoder.quant_conv.", "quant_conv.", "" },
    { "decoder.post_quant_conv.", "post_quant_conv.", "" },
    { 0 },
};

static const struct rule wan_rules[] = {
    { "conv1.", "quant_conv.", "" },
    { "conv2.", "post_quant_conv.", "" },
    { "encoder.conv1.", "encoder.conv_in.", "" },
    { "decoder.conv1.", "decoder.conv_in.", "" },
    { ".head.0.", ".norm_out.", "" },
    { ".head.2.", ".conv_out.", "" },
    { ".middle.0.", ".mid_block.resnets.0.", "" },
    { ".middle.1.", ".mid_block.attentions.0.", "" },
    { ".middle.2.", ".mid_block.resnets.1.", "" },
    { "encoder.downsamples.", "encoder.down_blocks.", "" },
    { ".residual.0.", ".norm1.", "" },
    { ".residual.2.", ".conv1.", "" },
    { ".residual.3.", ".norm2.", "" },
    { ".residual.6.", ".conv2.", "" },
    { ".shortcut.", ".conv_shortcut.", "" },
    { 0 },
};

/* A dot in `words` also matches an underscore. */
static bool starts_with_words(const char *name, const char *words)
{
    for (; *words; name++, words++)
        if (*name != *words && !(*words == '.' && *name == '_'))
            return false;
    return true;
}

/* Leaves a name that would grow too long as it is: no model asks for such a one. */
static void replace(char name[TENSOR_MAX_NAME], size_t at, size_t length, const char *text)
{
    char result[TENSOR_MAX_NAME];
    int size = snprintf(result, sizeof result, "%.*s%s%s", (int)at, name, text, name + at + length);

    if (size < TENSOR_MAX_NAME)
        memcpy(name, result, size + 1);
}

static void apply_rules(const struct rule *rules, bool underscores, char name[TENSOR_MAX_NAME])
{
    bool (*starts_with)(const char *, const char *) =
        underscores ? starts_with_words : text_starts_with;

    for (const struct rule *rule = rules; rule && rule->from; rule++) {
        size_t at = 0;

        while (rule->from[0] == '.' && name[at] && !starts_with(name + at, rule->from))
            at++;
        if (starts_with(name, rule->scope) && starts_with(name + at, rule->from))
            replace(name, at, strlen(rule->from), rule->to);
    }
}

static const struct rule *dit_rules(enum family family)
{
    return family == FAMILY_Z_IMAGE   ? z_image_rules
           : family == FAMILY_LUMINA2 ? lumina2_rules
                                      : NULL;
}

void names_translate_dit(enum family family, char name[TENSOR_MAX_NAME])
{
    apply_rules(dit_rules(family), true, name);
}

enum family names_dit_family(const struct tensor_list *tensors)
{
    if (tensors_count_blocks(tensors, "transformer_blocks") > 0)
        return FAMILY_QWEN_IMAGE;
    if (tensors_find(tensors, "cap_pad_token") || tensors_find(tensors, "x_pad_token") ||
        tensors_find(tensors, "layers.0.adaLN_modulation.0.weight"))
        return FAMILY_Z_IMAGE;
    return FAMILY_LUMINA2;
}

/* How one component's names differ from ours. */
struct dialect {
    const struct rule *rules[2];
    /* How a decoder's levels are laid out, where not as ours. */
    enum {
        LEVELS_OURS,
        LEVELS_REVERSED, /* LDM: numbered from the other end */
        LEVELS_FLAT,     /* Wan 2.1: one list of each level's blocks and then its upsampler */
        LEVELS_NESTED,   /* Wan 2.2: such a list for each level */
    } layout;
    int levels;
    int blocks;          /* in a level */
    bool norms_plus_one; /* llama.cpp folds Gemma's 1 + w into w */
};

/* The number that follows `stem` in the name, or -1. `*length` takes in the dot after it. */
static int number_after(const char *name, const char *stem, size_t *length)
{
    char *end;

    if (!text_starts_with(name, stem))
        return -1;

    long number = strtol(name + strlen(stem), &end, 10);
    *length = end + 1 - name;
    return *end == '.' && number >= 0 && number < TENSOR_MAX_COUNT ? number : -1;
}

static void renumber_decoder(const struct dialect *dialect, char name[TENSOR_MAX_NAME])
{
    bool reversed = dialect->layout == LEVELS_REVERSED, nested = dialect->layout == LEVELS_NESTED;
    size_t length = 0, inner_length = 0;
    int number = number_after(name, reversed ? "decoder.up." : "decoder.upsamples.", &length);
    char start[64];

    if (number < 0 || dialect->layout == LEVELS_OURS)
        return;

    int level = nested ? number : number / (dialect->blocks + 1);
    int place = nested ? number_after(name + length, "upsamples.", &inner_length)
                       : number % (dialect->blocks + 1);
    if (place < 0)
        return;
    if (reversed)
        snprintf(start, sizeof start, "decoder.up_blocks.%d.", dialect->levels - 1 - number);
    else if (place < dialect->blocks)
        snprintf(start, sizeof start, "decoder.up_blocks.%d.resnets.%d.", level, place);
    else
        snprintf(start, sizeof start, "decoder.up_blocks.%d.%s.", level,
                 nested ? "upsampler" : "upsamplers.0");
    replace(name, 0, length + inner_length, start);
}

static struct dialect vae_dialect(const struct tensor_list *tensors)
{
    int levels = tensors_count_blocks(tensors, "decoder.up"), blocks = 0;
    bool nested = tensors_count_blocks(tensors, "decoder.upsamples.0.upsamples") > 0;
    const char *list = nested ? "decoder.upsamples.0.upsamples" : "decoder.upsamples";
    int entries = tensors_count_blocks(tensors, list);

    if (levels > 0)
        return (struct dialect){ { ldm_rules }, LEVELS_REVERSED, .levels = levels };
    if (entries == 0)
        return (struct dialect){ .rules = { old_attention_rules } };
    while (blocks < entries && !tensors_findf(tensors, "%s.%d.resample.1.weight", list, blocks))
        blocks++;
    return (
        struct dialect){ { wan_rules }, nested ? LEVELS_NESTED : LEVELS_FLAT, .blocks = blocks };
}

static enum status find_dialect(const struct component *component, const struct weight_file *file,
                                struct dialect *out, struct error *err)
{
    static const char *const known[] = { "qwen3", "qwen2", "qwen2vl", "gemma2", NULL };
    const char *architecture =
        json_string_value(json_object_get(file->metadata, "general.architecture"));

    *out = (struct dialect){ 0 };
    if (component->kind == COMPONENT_VAE)
        *out = vae_dialect(&component->tensors);
    else if (component->kind == COMPONENT_DIT)
        out->rules[0] = dit_rules(names_dit_family(&component->tensors));
    else if (tensors_count_blocks(&component->tensors, "blk") == 0)
        return ST_OK;
    else if (!architecture || !name_matches(architecture, known))
        return fail(err, ST_INVALID,
                    "%s has the architecture %s; a text encoder must be qwen3, qwen2vl or gemma2",
                    file->path, architecture ? architecture : "(none)");
    else if (strcmp(architecture, "gemma2") == 0)
        *out = (struct dialect){ { gemma_rules, llama_cpp_rules }, .norms_plus_one = true };
    else
        out->rules[0] = llama_cpp_rules;
    return ST_OK;
}

/* The rows are q, k, v. There are as many of q as the model is wide, and of k as of v. */
static enum status add_split_qkv(struct component *component, const char *name,
                                 const struct tensor *fused, struct error *err)
{
    int64_t width = fused->matrix.cols, shared = fused->matrix.rows - width, first = 0;
    char text[SHAPE_TEXT_BYTES];

    TRY(tensor_check_readable(fused, err));
    if (fused->shape.rank != 2 || width == 0 || shared <= 0 || shared % 2 != 0)
        return tensor_fail(fused, err, "has shape %s, which does not split into q, k and v",
                           shape_text(&fused->shape, text));
    for (const char *letter = "qkv"; *letter; letter++) {
        struct tensor part = *fused;
        char part_name[TENSOR_MAX_NAME];

        part.shape.dims[0] = *letter == 'q' ? width : shared / 2;
        part.matrix = stored_rows(&fused->matrix, first, part.shape.dims[0]);
        first += part.matrix.rows;
        snprintf(part_name, sizeof part_name, "%.*s%c.weight",
                 (int)(strlen(name) - strlen("qkv.weight")), name, *letter);
        TRY(tensors_add(component->arena, &component->tensors, part_name, &part, err));
    }
    return ST_OK;
}

static enum status subtract_one(struct arena *arena, struct tensor *tensor, struct error *err)
{
    float *values;

    TRY(tensor_to_floats(arena, tensor, &values, err));
    for (int64_t i = 0; i < tensor->matrix.rows * tensor->matrix.cols; i++)
        values[i] -= 1;
    return ST_OK;
}

enum status names_translate(struct component *component, const struct weight_file *file,
                            struct error *err)
{
    const struct tensor_list old = component->tensors;
    struct dialect dialect;

    TRY(find_dialect(component, file, &dialect, err));
    component->tensors = (struct tensor_list){ 0 };
    for (size_t i = 0; i < old.count; i++) {
        char name[TENSOR_MAX_NAME];

        snprintf(name, sizeof name, "%s", old.items[i]->matrix.name);
        renumber_decoder(&dialect, name);
        apply_rules(dialect.rules[0], false, name);
        apply_rules(dialect.rules[1], false, name);
        if (dialect.norms_plus_one && text_ends_with(name, "norm.weight"))
            TRY(subtract_one(component->arena, old.items[i], err));
        if (component->kind == COMPONENT_DIT && text_ends_with(name, ".to_qkv.weight"))
            TRY(add_split_qkv(component, name, old.items[i], err));
        else
            TRY(tensors_add(component->arena, &component->tensors, name, old.items[i], err));
    }
    return ST_OK;
}
