"""Runs one loaded model in f32, bf16 or row-wise fp8, with one copy of its large weights."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FP8_MAX = 448.0
ROW_MULTIPLE, LEAST_ROWS = 16, 64  # _scaled_mm has no row-wise kernel for some other counts


def quantise_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    return (rows / scales).to(torch.float8_e4m3fn), scales


def fp8_linear(x: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None) -> Tensor:
    """PyTorch's dynamic quantisation: e4m3 operands, with a scale for each row of both."""
    flat = x.flatten(0, -2)
    lacking = max(-len(flat) % ROW_MULTIPLE, LEAST_ROWS - len(flat))
    rows, scales = quantise_rows(F.pad(flat, (0, 0, 0, lacking)) if lacking else flat)
    product = torch._scaled_mm(
        rows, weight.T, scales, weight_scales.T, bias=bias, out_dtype=x.dtype, use_fast_accum=True
    )
    return product[: len(flat)].unflatten(0, x.shape[:-1])


def takes_fp8(path: str, layer: nn.Linear) -> bool:
    """Attention and feed-forward layers do. Modulation stays in bf16, as it does in Bulkhead."""
    modulation = any(part in path for part in ("adaLN", "_mod", "norm"))
    return not modulation and layer.in_features % 16 == 0 and layer.out_features % 16 == 0


def replace_linears(
    modules: Iterable[nn.Module], replacement: Callable[[str, nn.Linear], nn.Module]
) -> None:
    for module in modules:
        paths = [path for path, layer in module.named_modules() if isinstance(layer, nn.Linear)]
        for path in paths:
            module.set_submodule(path, replacement(path, module.get_submodule(path)))


class StoredLinear(nn.Module):
    """Keeps its matrix as it was stored, and converts it for each product."""

    def __init__(self, layer: nn.Linear, home: str, takes_fp8: bool) -> None:
        super().__init__()
        self.matrix, self.bias = layer.weight.data.to(home), layer.bias
        self.takes_fp8, self.in_fp8 = takes_fp8, False
        self.peak: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.matrix.to(x.device).to(x.dtype)
        if self.in_fp8:
            return fp8_linear(x, *quantise_rows(weight), self.bias)
        product = F.linear(x, weight, self.bias)
        if self.peak is None:
            self.peak = product.abs().max()
        return product


class Convertible:
    """A model whose blocks' matrices live on `home`, while it runs on `device`."""

    def __init__(self, model: nn.Module, blocks: list[nn.Module], device: str, home: str) -> None:
        replace_linears(blocks, lambda path, old: StoredLinear(old, home, takes_fp8(path, old)))
        self._layers = [layer for layer in model.modules() if isinstance(layer, StoredLinear)]
        self._stored = [(parameter, parameter.data) for parameter in model.to(device).parameters()]

    def use(self, precision: str) -> None:
        """Buffers, such as RoPE's frequencies, stay as they are, as from_pretrained() has them."""
        for parameter, stored in self._stored:
            parameter.data = stored.to(torch.float32 if precision == "f32" else torch.bfloat16)
        for layer in self._layers:
            layer.in_fp8 = precision == "fp8" and layer.takes_fp8

    def peak_activation(self) -> float:
        """The largest result of a block's product, in the first pass."""
        return max(float(layer.peak) for layer in self._layers if layer.peak is not None)
