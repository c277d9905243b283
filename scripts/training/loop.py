"""An optimiser and a training loop whose steps are single CUDA graphs."""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

MATRIX_RATE, OTHER_RATE, WEIGHT_DECAY = 0.018, 4e-3, 0.02
WARM_UP_STEPS = 40


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz iterations with Muon's coefficients, on [count, rows, columns]."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT * (matrices.shape[1] / matrices.shape[2]) ** 0.5
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.float()


def _flatten(tensors: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors]).float()


class Optimiser:
    """Muon for the hidden matrices and Adam for the rest, on one flat f32 copy of the weights."""

    def __init__(self, model: nn.Module) -> None:
        by_shape: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        others: list[Tensor] = []
        for name, tensor in model.named_parameters():
            shape = len(tensor), tensor[0].numel()
            hidden = min(shape) >= 16 and not any(s in name for s in ("embed_tokens", "reader"))
            (by_shape[shape] if hidden else others).append(tensor)
        self.shapes = [(len(group), *shape) for shape, group in by_shape.items()]
        groups = [*by_shape.values(), others]
        self.parameters = [tensor for group in groups for tensor in group]
        self.group_sizes = [sum(tensor.numel() for tensor in group) for group in groups]
        self.weights = _flatten(self.parameters).detach()
        self.momentum = torch.zeros_like(self.weights)
        self.variance = self.weights.new_zeros(self.group_sizes[-1])
        self.rate = self.weights.new_zeros(())  # the share of the full rates

    def step(self, loss: Tensor) -> None:
        gradient = _flatten(torch.autograd.grad(loss, self.parameters, materialize_grads=True))
        with torch.no_grad():
            # Every batch counts alike, whatever its size.
            gradient = (gradient / (gradient.norm() + 1e-12)).nan_to_num(0, 0, 0)
            self.momentum.lerp_(gradient, 0.07)
            self.variance.lerp_(gradient[-len(self.variance) :].square(), 0.01)
            *matrices, rest = self.momentum.lerp(gradient, 0.07).split(self.group_sizes)
            updates = [
                MATRIX_RATE * _orthogonalise(group.view(shape))
                for group, shape in zip(matrices, self.shapes, strict=True)
            ]
            updates.append(OTHER_RATE * rest / (self.variance.sqrt() + 1e-10))
            update = _flatten(updates) + MATRIX_RATE * WEIGHT_DECAY * self.weights
            self.weights.sub_(self.rate * update)
            rounded = self.weights.to(self.parameters[0].dtype)
            pieces = rounded.split([tensor.numel() for tensor in self.parameters])
            views = [piece.view_as(t) for piece, t in zip(pieces, self.parameters, strict=True)]
            torch._foreach_copy_(self.parameters, views)


class Trainer:
    """Trains one model on its own stream. Each step takes one of the losses, by its weight."""

    def __init__(
        self, name: str, model: nn.Module, losses: dict[Callable[[], Tensor], float], graphs: bool
    ) -> None:
        self.name, self.steps = name, 0
        self.optimiser = Optimiser(model)
        self.loss = torch.zeros_like(self.optimiser.rate)
        self.stream = torch.cuda.Stream() if self.loss.is_cuda else None
        self.odds = list(losses.values())
        self.actions: list[Callable[[], None]] = [partial(self._learn, loss) for loss in losses]
        if graphs:
            self.pool = torch.cuda.graph_pool_handle()
            self.actions = [self._capture(action) for action in self.actions]

    def _learn(self, compute_loss: Callable[[], Tensor]) -> None:
        loss = compute_loss()
        self.optimiser.step(loss)
        self.loss.lerp_(loss.detach(), 0.05)

    def _capture(self, action: Callable[[], None]) -> Callable[[], None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            action()  # lets the libraries choose their kernels
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.pool, stream=self.stream):
            action()
        return graph.replay

    def advance(self, progress: float) -> None:
        """Start a step, unless the last is still running."""
        if self.stream is not None and not self.stream.query():
            return
        self.steps += 1
        with torch.cuda.stream(self.stream):
            self.optimiser.rate.fill_(min(self.steps / WARM_UP_STEPS, 1, 1.15 * (1 - progress)))
            random.choices(self.actions, self.odds)[0]()


def synchronise() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def train(trainers: list[Trainer], seconds: float) -> None:
    """The rates fall to zero as the time runs out."""
    synchronise()
    start, reports = time.monotonic(), 0
    while (progress := (time.monotonic() - start) / seconds) < 1:
        for trainer in trainers:
            trainer.advance(progress)
        if progress * 20 > reports:
            reports += 1
            states = (f"{t.name} step {t.steps}, loss {t.loss.item():.4f}" for t in trainers)
            print(f"{progress:4.0%}", "; ".join(states), flush=True)
    synchronise()
