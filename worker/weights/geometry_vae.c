/* Configs of autoencoders, from their tensors. */
#include "worker/weights/inference.h"

static int count_levels(const struct inference *in)
{
    return tensors_count_blocks(in->tensors, "decoder.up_blocks");
}

/* Levels are counted from the picture's side, as configs list them. */
static int64_t decoder_width(struct inference *in, int levels, int level)
{
    return infer_dim(in, 0, "decoder.up_blocks.%d.resnets.0.conv1.weight", levels - 1 - level);
}

/* A decoder's level has one more. */
static int encoder_blocks_per_level(const struct inference *in)
{
    return tensors_count_blocks(in->tensors, "decoder.up_blocks.0.resnets") - 1;
}

static void set_present(struct inference *in, const char *key, const char *tensor)
{
    infer_set(in, key, json_boolean(tensors_find(in->tensors, tensor)));
}

/* FLUX.1's and FLUX.2's. The latter's decoder may be narrower than its encoder. */
static void infer_flux(struct inference *in, bool second)
{
    int levels = count_levels(in);
    bool own_widths = second && tensors_count_blocks(in->tensors, "encoder.down_blocks") > 0;
    const char *decoder_key = own_widths ? "decoder_block_out_channels" : "block_out_channels";

    infer_set(in, "block_out_channels", json_array());
    infer_set(in, decoder_key, json_array());
    for (int level = 0; level < levels && in->status == ST_OK; level++) {
        infer_append(in, decoder_key, json_integer(decoder_width(in, levels, level)));
        if (own_widths)
            infer_append(in, "block_out_channels",
                         json_integer(infer_dim(
                             in, 0, "encoder.down_blocks.%d.resnets.0.conv1.weight", level)));
    }
    infer_size(in, "layers_per_block", encoder_blocks_per_level(in));
    infer_size(in, "latent_channels", infer_dim(in, 1, "decoder.conv_in.weight"));
    infer_size(in, "out_channels", infer_dim(in, 0, "decoder.conv_out.weight"));
    set_present(in, "mid_block_add_attention", "decoder.mid_block.attentions.0.to_q.weight");
    set_present(in, "use_quant_conv", "quant_conv.weight");
    set_present(in, "use_post_quant_conv", "post_quant_conv.weight");
    infer_assume(in, "norm_num_groups");
    if (second) {
        infer_assume(in, "batch_norm_eps");
        return;
    }
    /* Stable Diffusion's autoencoders have these convolutions, and each its own scale. */
    if (tensors_find(in->tensors, "post_quant_conv.weight") && !infer_hinted(in, "scaling_factor"))
        infer_fail(in, "the latent's scale of an autoencoder that is not FLUX's");
    infer_assume(in, "scaling_factor");
    infer_assume(in, "shift_factor");
}

/* A level halves time where its upsampler has a time_conv, unless the file has left those out. */
static void infer_time_halving(struct inference *in, int levels, const char *upsampler)
{
    const char *key = "temperal_downsample"; /* as diffusers spells it */

    if (!tensors_findf(in->tensors, "decoder.up_blocks.0.%s.time_conv.weight", upsampler)) {
        infer_assume(in, key);
        return;
    }
    infer_set(in, key, json_array());
    for (int block = levels - 2; block >= 0; block--)
        infer_append(
            in, key,
            json_boolean(tensors_findf(in->tensors, "decoder.up_blocks.%d.%s.time_conv.weight",
                                       block, upsampler)));
}

/* Qwen-Image's and, with `residual`, Qwen-Image-2.1's. */
static void infer_qwen(struct inference *in, bool residual)
{
    int levels = count_levels(in);
    int64_t base = decoder_width(in, levels, 0);
    int64_t channels = infer_dim(in, 1, "decoder.conv_in.weight");

    infer_size(in, residual ? "decoder_base_dim" : "base_dim", base);
    if (residual && tensors_find(in->tensors, "encoder.conv_in.weight"))
        infer_size(in, "base_dim", infer_dim(in, 0, "encoder.conv_in.weight"));
    if (residual)
        infer_size(in, "out_channels", infer_dim(in, 0, "decoder.conv_out.weight"));
    infer_set(in, "dim_mult", json_array());
    for (int level = 0; level < levels && in->status == ST_OK; level++)
        infer_append(in, "dim_mult",
                     json_integer(infer_ratio(in, decoder_width(in, levels, level), base,
                                              "the levels' widths")));
    infer_size(in, "z_dim", channels);
    infer_size(in, "num_res_blocks", encoder_blocks_per_level(in));
    infer_time_halving(in, levels, residual ? "upsampler" : "upsamplers.0");
    infer_assume(in, "latents_std");
    if ((int64_t)json_array_size(infer_assume(in, "latents_mean")) != channels)
        infer_fail(in, "the latent's mean and deviation");
}

void infer_vae(struct inference *in)
{
    if (tensors_count_blocks(in->tensors, "decoder.down_blocks") > 0) {
        infer_start(in, "{ \"_class_name\": \"PrimalVAE\" }"); /* its model reads the shapes */
    } else if (tensors_find(in->tensors, "decoder.up_blocks.0.upsampler.resample.1.weight")) {
        infer_start(in, published_qwen_image21_vae);
        infer_qwen(in, true);
    } else if (tensors_find(in->tensors, "decoder.norm_out.gamma")) {
        infer_start(in, published_models[FAMILY_QWEN_IMAGE].config[COMPONENT_VAE]);
        infer_qwen(in, false);
    } else if (tensors_find(in->tensors, "bn.running_mean")) {
        infer_start(in, published_flux2_vae);
        infer_flux(in, true);
    } else {
        infer_start(in, published_models[FAMILY_Z_IMAGE].config[COMPONENT_VAE]);
        infer_flux(in, false);
    }
}
