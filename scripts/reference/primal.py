"""The Primal autoencoder, written from a description of its graph. diffusers has no such class."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _conv(inputs: int, outputs: int, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation)


class ChannelNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * self.weight[:, None, None]


class Block(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = ChannelNorm(width), _conv(width, width, dilation)
        self.norm2, self.conv2 = ChannelNorm(width), _conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


def _levels(widths: list[int], counts: list[int]) -> nn.ModuleList:
    return nn.ModuleList(
        nn.Sequential(*(Block(width, 2 ** (index % 3)) for index in range(count)))
        for width, count in zip(widths, counts, strict=True)
    )


class UNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, widths: list[int], counts: list[int]) -> None:
        super().__init__()
        self.conv_in = _conv(inputs, widths[0])
        self.down_blocks = _levels(widths, counts)
        self.downs = nn.ModuleList(_conv(4 * fine, coarse) for fine, coarse in pairwise(widths))
        self.ups = nn.ModuleList(_conv(coarse, 4 * fine) for fine, coarse in pairwise(widths))
        self.up_blocks = _levels(widths[:-1], counts[:0:-1])
        self.norm_out, self.conv_out = ChannelNorm(widths[0]), _conv(widths[0], outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down_blocks[0](self.conv_in(x))
        skips = []
        for down, blocks in zip(self.downs, self.down_blocks[1:], strict=True):
            skips.append(x)
            x = blocks(down(F.pixel_unshuffle(x, 2)))
        for up, blocks in zip(self.ups[::-1], self.up_blocks[::-1], strict=True):
            x = blocks(skips.pop() + F.pixel_shuffle(up(x), 2))
        return self.conv_out(F.silu(self.norm_out(x)))


class Primal(nn.Module):
    def __init__(self, latent_channels: int, widths: list[int], counts: list[int]) -> None:
        super().__init__()
        self.encoder = UNet(12, latent_channels, widths, counts)
        self.decoder = UNet(latent_channels, 12, widths, counts)
        self.register_buffer("arch_spec", torch.tensor(widths + counts, dtype=torch.int32))

    @property
    def dtype(self) -> torch.dtype:
        return self.decoder.conv_in.weight.dtype

    def encode(self, image: Tensor) -> Tensor:
        return self.encoder(F.pixel_unshuffle(image, 2))

    def decode(self, latent: Tensor) -> Tensor:
        return F.pixel_shuffle(self.decoder(latent), 2)
