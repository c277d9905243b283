"""Builds each family's components from their configs' values, which default to the real sizes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import diffusers
import torch
import transformers

from reference.families import FAMILIES, apply_logit_cap

Config = dict[str, Any]


def flux_blocks() -> Config:
    return {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
    }


def flux_vae(**changes: Any) -> Any:
    config = flux_blocks() | {
        "latent_channels": 16,
        "sample_size": 1024,
        "scaling_factor": 0.3611,
        "shift_factor": 0.1159,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
    }
    return diffusers.AutoencoderKL(**config | changes)


def decoder_sizes(width: int, hidden: int, layers: int, heads: int, kv_heads: int) -> Config:
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def qwen3(**changes: Any) -> Any:
    config = decoder_sizes(2560, 9728, 36, 32, 8) | {"head_dim": 128, "rope_theta": 1000000}
    return transformers.Qwen3Model(transformers.Qwen3Config(**config | changes))


def gemma2(**changes: Any) -> Any:
    return transformers.Gemma2Model(transformers.Gemma2Config(**changes))


def qwen25_vl(**changes: Any) -> Any:
    """The vision tower, which a text prompt never meets, is always tiny."""
    text: Config = decoder_sizes(3584, 18944, 28, 28, 4) | {"rms_norm_eps": 1e-6} | changes
    pairs = text["hidden_size"] // text["num_attention_heads"] // 2
    sections = [pairs - 2 * (3 * pairs // 8), 3 * pairs // 8, 3 * pairs // 8]
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision |= {"patch_size": 2, "out_hidden_size": text["hidden_size"]}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def z_image_dit(**changes: Any) -> Any:
    return diffusers.ZImageTransformer2DModel(**{"axes_lens": [1536, 512, 512]} | changes)


def lumina2_dit(**changes: Any) -> Any:
    return diffusers.Lumina2Transformer2DModel(**{"cap_feat_dim": 2304} | changes)


_CLASSES: dict[str, dict[str, Callable[..., Any]]] = {
    "z-image": {"text_encoder": qwen3, "transformer": z_image_dit, "vae": flux_vae},
    "lumina2": {"text_encoder": gemma2, "transformer": lumina2_dit, "vae": flux_vae},
    "qwen-image": {
        "text_encoder": qwen25_vl,
        "transformer": diffusers.QwenImageTransformer2DModel,
        "vae": diffusers.AutoencoderKLQwenImage,
    },
}

_SCHEDULES: dict[str, Config] = {
    "z-image": {"shift": 3.0},
    "lumina2": {"shift": 6.0},
    "qwen-image": {
        "use_dynamic_shifting": True,
        "max_shift": 0.9,
        "max_image_seq_len": 8192,
        "shift_terminal": 0.02,
    },
}

COMPONENTS = ("text_encoder", "transformer", "vae")


@dataclass(frozen=True)
class Geometry:
    """A family, and how its configs differ from the published ones."""

    family: str
    text_encoder: Config = field(default_factory=dict)
    transformer: Config = field(default_factory=dict)
    vae: Config = field(default_factory=dict)
    scheduler: Config = field(default_factory=dict)

    def component(
        self, name: str, tokenizer: Any, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> Any:
        changes = dict(getattr(self, name))
        if name == "text_encoder":
            changes["vocab_size"] = len(tokenizer) + -len(tokenizer) % 32
            changes["bos_token_id"] = tokenizer.bos_token_id
            changes["eos_token_id"] = tokenizer.eos_token_id
        torch.set_default_dtype(dtype)
        try:
            with torch.device(device):
                return _CLASSES[self.family][name](**changes).eval()
        finally:
            torch.set_default_dtype(torch.float32)

    def pipeline(self, tokenizer: Any, **components: Any) -> Any:
        """Of the components given; the others are absent."""
        schedule = _SCHEDULES[self.family] | self.scheduler
        pipe = getattr(diffusers, FAMILIES[self.family].pipeline)(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**schedule),
            tokenizer=tokenizer,
            **dict.fromkeys(COMPONENTS) | components,
        )
        return apply_logit_cap(pipe)


def full_size(family: str, layers: int | None = None) -> Geometry:
    """The published sizes, or the published widths with fewer layers."""
    if layers is None:
        return Geometry(family)
    depth = {"n_layers" if family == "z-image" else "num_layers": layers}
    return Geometry(family, text_encoder={"num_hidden_layers": layers + 1}, transformer=depth)
