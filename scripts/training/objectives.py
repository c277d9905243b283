"""What the autoencoder and the DiT with its text encoder are trained to do."""

import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training import batched, drawing
from training.language import COLOURS, SHAPES, all_scenes, describe

LOG_VARIANCE = -12.0
STEPS = 8


def _palette(device: torch.device) -> Tensor:
    return torch.tensor(list(COLOURS.values()), device=device) / 127.5 - 1


def autoencoder_loss(vae: Any, count: int, side: int) -> Callable[[], Tensor]:
    palette, basis = _palette(vae.device), drawing.latent_basis().to(vae.device)
    scale, shift, dtype = vae.config.scaling_factor, vae.config.shift_factor, vae.dtype

    def loss() -> Tensor:
        pictures = drawing.clutter(palette, count, side)
        latents = drawing.project(pictures, basis)
        # The decoder learns to look past the noise that a small DiT leaves.
        noise = 0.12 * torch.rand_like(latents[:, :1, :1, :1]) * torch.randn_like(latents)
        error = vae.decoder(((latents + noise) / scale + shift).to(dtype)).float() - pictures
        some = -(-count // 4)
        mean, log_variance = vae.encoder(pictures[:some].to(dtype)).float().chunk(2, dim=1)
        return (
            error.abs().mean()
            + 4 * error.square().mean()
            + 0.3 * F.l1_loss((mean - shift) * scale, latents[:some])
            + 0.01 * (log_variance - LOG_VARIANCE).square().mean()
        )

    return loss


def write_prompts(tokenizer: Any, count: int, device: torch.device) -> dict[int, Tensor]:
    """By padded length, rows of: the length, the scene, which of its parts are named, the ids."""
    rng, scenes, colours = random.Random(0), all_scenes(), list(COLOURS)
    texts, labels = [], []
    for scene in rng.choices(scenes, k=count):
        text, named = describe(scene, rng, rng.choice((0, 0, 0, 0, 0, 1, 2, rng.randint(3, 14))))
        texts.append(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")
        indices = (
            SHAPES.index(scene.shape),
            colours.index(scene.colour),
            colours.index(scene.ground),
        )
        labels.append([*indices, *named])
    rows = defaultdict(list)
    for label, encoding in zip(
        labels, tokenizer.backend_tokenizer.encode_batch(texts), strict=True
    ):
        ids = encoding.ids
        length = batched.padded(len(ids))
        rows[length].append([len(ids), *label, *ids] + [0] * (length - len(ids)))
    return {length: torch.tensor(group, device=device) for length, group in rows.items()}


class Denoiser(nn.Module):
    """The text encoder and the DiT, with aids that the saved model does not need."""

    def __init__(self, text_encoder: Any, dit: Any, shift: float) -> None:
        super().__init__()
        self.text_encoder, self.dit, self.shift = text_encoder, dit, shift
        # Reads the scene from the tokens, which teaches the language much sooner.
        self.reader = nn.Linear(dit.dim, 3 * (len(COLOURS) + 1), device=dit.device, dtype=dit.dtype)
        # Reads a patch's place, which it can learn only from how it attends to the caption.
        self.place_reader = nn.Linear(dit.dim, 2, device=dit.device, dtype=dit.dtype)
        # Damps the fast time features, so that what is learnt at one time serves those near it.
        frequencies = 10000 ** (-torch.arange(128, device=dit.device) / 128)
        self.damping = (0.02 / frequencies).clamp(max=1).square().repeat(2)

    def fold_damping(self) -> None:
        self.dit.t_embedder.mlp[0].weight.data.mul_(self.damping)

    def _draw_sigmas(self, count: int) -> Tensor:
        """Half are those of the default schedule."""
        even, choice = torch.rand(2, count, device=self.damping.device)
        even = torch.where(choice < 0.5, (even * STEPS).ceil() / STEPS, even).clamp(min=0.02)
        return self.shift * even / (1 + (self.shift - 1) * even)

    def _reading_loss(self, caption: Tensor, scenes: Tensor, named: Tensor) -> Tensor:
        logits = self.reader(caption).float().unflatten(-1, (3, -1))
        answers = torch.where(named == 1, scenes, len(COLOURS))[:, None, :, None]
        right = answers == torch.arange(logits.shape[-1], device=logits.device)
        return -(logits.log_softmax(-1) * right).sum(-1).mean()

    def loss(self, prompts: Tensor, count: int, size: tuple[int, int]) -> Callable[[], Tensor]:
        dit, device = self.dit, self.damping.device
        palette, basis = _palette(device), drawing.latent_basis().to(device)
        rope = batched.rope_table(dit, size, prompts.shape[1] - 7)
        across, down = ((torch.arange(8, side, 16) - side / 2) / min(size) for side in size)
        places = 4 * torch.cartesian_prod(down, across).to(device)

        def loss() -> Tensor:
            rows = prompts[torch.randint(len(prompts), (count,), device=device)]
            lengths, scenes, named, ids = rows[:, 0], rows[:, 1:4], rows[:, 4:7], rows[:, 7:]
            colours = palette[scenes[:, 1]], palette[scenes[:, 2]]
            clean, other = (
                drawing.scene_latents(drawing.one_figure(scenes[:, 0], size), *colours, basis)
                for _ in range(2)
            )
            sigmas = self._draw_sigmas(count)
            sigma = sigmas.view(-1, 1, 1, 1)
            # Long early steps leave the ghost of a figure elsewhere, which later ones must remove.
            ghost = torch.rand_like(sigma) * (0.45 * (1 - sigma)).minimum(0.15 * sigma)
            noisy = clean.lerp(torch.randn_like(clean), sigma) + ghost * (other - clean)
            text = batched.encode_text(self.text_encoder, ids.contiguous())
            caption = batched.refine_caption(dit, text, lengths, rope)
            features = batched.time_features(dit, sigmas) * self.damping
            prediction, states = batched.predict(dit, noisy, features, caption, rope)
            error = prediction - (clean - noisy) / sigma
            # The root keeps the guesswork of the first step from drowning the others.
            flow = (error.square().mean((1, 2, 3)) + 0.002).sqrt().mean()
            reading = self._reading_loss(caption, scenes, named)
            reading = reading + self._reading_loss(states[1][:, ::7], scenes, named)
            placing = (self.place_reader(states[0]).float() - places).abs().mean()
            return flow + 0.05 * reading + 0.1 * placing

        return loss
