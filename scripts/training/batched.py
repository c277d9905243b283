"""Z-Image's forward pass over a batch of one shape, on the parameters of diffusers' own modules.

diffusers' pass works on lists and waits for the device, which a CUDA graph cannot do.
train_demo.py checks that the two agree.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

PAD_MULTIPLE = 32


def padded(count: int) -> int:
    return count + -count % PAD_MULTIPLE


def encode_text(encoder: Any, ids: Tensor) -> Tensor:
    """The last layer but one. Attention is causal, so padding on the right needs no mask."""
    x = encoder.embed_tokens(ids)
    rope = encoder.rotary_emb(x, torch.arange(ids.shape[1], device=ids.device)[None])
    for layer in encoder.layers[:-1]:
        x = layer(x, position_embeddings=rope)
    return x


def rope_table(dit: Any, size: tuple[int, int], caption_tokens: int) -> Tensor:
    """Complex, [padded image tokens + caption tokens, 1, head size / 2]."""
    rows, columns = torch.arange(size[1] // 16), torch.arange(size[0] // 16)
    image = torch.cartesian_prod(torch.tensor([caption_tokens + 1]), rows, columns)
    caption = F.pad(torch.arange(1, caption_tokens + 1)[:, None], (0, 2))
    ids = torch.cat([F.pad(image, (0, 0, 0, -len(image) % PAD_MULTIPLE)), caption])
    return dit.rope_embedder(ids.to(dit.device))[:, None]


def _norm(module: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], module.weight, module.eps)


def _attention(module: Any, x: Tensor, rope: Tensor) -> Tensor:
    def turn(heads: Tensor) -> Tensor:
        pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * rope).flatten(-2).to(heads.dtype)

    layers = (module.to_q, module.to_k, module.to_v)
    q, k, v = (layer(x).unflatten(-1, (module.heads, -1)) for layer in layers)
    q, k = turn(_norm(module.norm_q, q)), turn(_norm(module.norm_k, k))
    mixed = F.scaled_dot_product_attention(*(heads.transpose(1, 2) for heads in (q, k, v)))
    return module.to_out[0](mixed.transpose(1, 2).flatten(2))


def _block(block: Any, x: Tensor, rope: Tensor, time: Tensor) -> Tensor:
    attention_scale, attention_gate, scale, gate = block.adaLN_modulation(time).chunk(4, dim=-1)
    h = _attention(block.attention, _norm(block.attention_norm1, x) * (1 + attention_scale), rope)
    x = torch.addcmul(x, attention_gate.tanh(), _norm(block.attention_norm2, h))
    h = block.feed_forward(_norm(block.ffn_norm1, x) * (1 + scale))
    return torch.addcmul(x, gate.tanh(), _norm(block.ffn_norm2, h))


def refine_caption(dit: Any, text: Tensor, lengths: Tensor, rope: Tensor) -> Tensor:
    real = torch.arange(text.shape[1], device=text.device) < lengths[:, None]
    x = torch.where(real[..., None], dit.cap_embedder(text), dit.cap_pad_token)
    for block in dit.context_refiner:
        h = _attention(block.attention, _norm(block.attention_norm1, x), rope[-x.shape[1] :])
        x = x + _norm(block.attention_norm2, h)
        x = x + _norm(block.ffn_norm2, block.feed_forward(_norm(block.ffn_norm1, x)))
    return x


def time_features(dit: Any, sigmas: Tensor) -> Tensor:
    return dit.t_embedder.timestep_embedding((1 - sigmas) * dit.t_scale, 256)


def predict(
    dit: Any, latents: Tensor, features: Tensor, caption: Tensor, rope: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The clean latents minus the noise, as [batch, channels, h, w]; each layer's image tokens."""
    batch, channels, height, width = latents.shape
    time = dit.t_embedder.mlp(features.to(caption.dtype))
    patches = latents.reshape(batch, channels, height // 2, 2, width // 2, 2)
    patches = patches.permute(0, 2, 4, 3, 5, 1).reshape(batch, -1, 4 * channels)
    count = patches.shape[1]
    x = dit.all_x_embedder["2-1"](patches.to(caption.dtype))
    x = torch.cat([x, dit.x_pad_token.expand(batch, padded(count) - count, -1)], dim=1)
    for block in dit.noise_refiner:
        x = _block(block, x, rope[: x.shape[1]], time[:, None])
    x = torch.cat([x, caption], dim=1)
    states = []
    for block in dit.layers:
        x = _block(block, x, rope, time[:, None])
        states.append(x[:, :count])
    patches = dit.all_final_layer["2-1"](states[-1], c=time).float()
    patches = patches.view(batch, height // 2, width // 2, 2, 2, channels)
    return patches.permute(0, 5, 1, 3, 2, 4).reshape(latents.shape), states
