"""Draws batches of scenes on the device, and defines their latents.

Nothing here waits for the device or copies to it, so all of it can run inside a CUDA graph.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

LATENT_GAIN = 1.5


def coverage(shapes: Tensor, x: Tensor, y: Tensor, radius: Tensor, size: tuple[int, int]) -> Tensor:
    """The share of each pixel inside each figure, [batch, 1, height, width]. Units are pixels."""
    shapes, x, y, radius = (values.view(-1, 1, 1, 1) for values in (shapes, x, y, radius))
    across = (torch.arange(size[0], device=x.device) + 0.5 - x).abs()
    down = torch.arange(size[1], device=x.device)[:, None] + 0.5 - y
    circle = torch.hypot(across, down) - radius
    square = torch.maximum(across, down.abs()) - 0.88 * radius
    triangle = torch.maximum((2 * across - down - radius) / math.sqrt(5), down - radius)
    distance = torch.where(shapes == 0, circle, torch.where(shapes == 1, square, triangle))
    return (0.5 - distance).clamp(0, 1)


def one_figure(shapes: Tensor, size: tuple[int, int]) -> Tensor:
    """The coverage of figures near the middle, of a size that suits the picture."""
    x, y, radius = torch.rand(3, len(shapes), device=shapes.device)
    side = min(size)
    x, y = size[0] / 2 + 0.16 * side * (x - 0.5), size[1] / 2 + 0.16 * side * (y - 0.5)
    return coverage(shapes, x, y, side * (0.26 + 0.08 * radius), size)


def clutter(palette: Tensor, count: int, side: int) -> Tensor:
    """For the autoencoder: up to three figures anywhere, in any colours, at times on a gradient."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(count, *shape, device=palette.device)

    def colours() -> Tensor:
        named = palette[torch.randint(len(palette), (count,), device=palette.device)]
        return torch.where(uniform(1) < 0.7, named, 2 * uniform(3) - 1)[..., None, None]

    gradient = F.interpolate(2 * uniform(3, 3, 3) - 1, (side, side), mode="bilinear")
    pictures = torch.where(uniform(1, 1, 1) < 0.1, gradient, colours())
    for presence in (0.97, 0.35, 0.15):
        shapes = torch.randint(3, (count,), device=palette.device)
        radius = side * (0.1 + 0.5 * uniform())
        figure = coverage(shapes, side * uniform(), side * uniform(), radius, (side, side))
        pictures = pictures.lerp(colours(), figure * (uniform(1, 1, 1) < presence))
    return pictures


def latent_basis() -> Tensor:
    """[16, 3, 8, 8]: four cosine waves of each colour, and four finer ones of brightness.

    The encoder learns to give these coefficients. As they are known beforehand, the DiT need not
    wait for the autoencoder, and the two train side by side.
    """
    waves = torch.cos(torch.arange(3)[:, None] * (torch.arange(8) + 0.5) * math.pi / 8)
    waves = F.normalize(waves, dim=1)
    parts = [(rgb, y, x) for rgb in torch.eye(3) for y in (0, 1) for x in (0, 1)]
    parts += [(torch.full((3,), 0.5), y, x) for y, x in ((0, 2), (2, 0), (1, 2), (2, 1))]
    basis = [rgb[:, None, None] * torch.outer(waves[y], waves[x]) for rgb, y, x in parts]
    return torch.stack(basis) * LATENT_GAIN / 8


def project(pictures: Tensor, basis: Tensor) -> Tensor:
    return torch.einsum("bkhw,ck->bchw", F.pixel_unshuffle(pictures, 8), basis.flatten(1))


def scene_latents(figure: Tensor, colour: Tensor, ground: Tensor, basis: Tensor) -> Tensor:
    """project() of a figure in one colour on another, without painting the picture."""
    moments = project(figure, basis.view(-1, 1, 8, 8)).unflatten(1, (-1, 3))
    flat = (ground @ basis.sum((2, 3)).T)[..., None, None]
    return flat + (moments * (colour - ground)[:, None, :, None, None]).sum(2)
