"""Linear layers with ReLUs between them, as one step of autograd.

In a small network, calling each layer and tracking its gradient costs a good part of what its product does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from advgeom.core import matmul


def join_dense_layers(part: nn.Module) -> None:
    """If this is a plain `nn.Sequential`, make it run each stack of linear layers and ReLUs at once."""
    if type(part) is not nn.Sequential or "forward" in vars(part) or not matmul.AVAILABLE:
        return
    groups: list[list[Any]] = []
    for layer in part:
        if groups and _is_linear(layer) and _ends_in_linear_and_relu(groups):
            groups[-2:] = [[*groups[-2], *groups[-1], layer]]
        else:
            groups.append([layer])
    if len(groups) < len(part):
        steps = [DenseStack(group) if len(group) > 1 else group[0] for group in groups]
        vars(part)["forward"] = partial(_in_turn, steps)


class DenseStack:
    """Computes linear layers with fixed weights, and a ReLU between each two."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self.weights = [layer.weight for layer in layers[::2]]
        self.biases = [layer.bias for layer in layers[::2]]
        self.mean_size = sum(weight.numel() for weight in self.weights) / len(self.weights)

    def __call__(self, x: Tensor) -> Tensor:
        # A function mode, such as the smoothing of gradients, must see each ReLU.
        large = x.ndim == 2 and not has_torch_function((x,)) and len(x) * self.mean_size >= matmul.WORK
        if large and matmul.suits_onednn(x, []):
            return _AtOnce.apply(x, self)
        return _in_turn(self.layers, x)


class _AtOnce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: DenseStack) -> Tensor:
        hidden = []
        for weight, bias in zip(stack.weights[:-1], stack.biases[:-1], strict=True):
            x = matmul.plain_product(x, weight, bias).relu_()
            hidden.append(x)
        ctx.weights = stack.weights
        ctx.save_for_backward(*hidden)
        return matmul.plain_product(x, stack.weights[-1], stack.biases[-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        plain = not torch.is_grad_enabled() and matmul.suits_onednn(gradient, [])
        product = matmul.plain_product if plain else matmul.linear
        for weight, active in zip(ctx.weights[:0:-1], reversed(ctx.saved_tensors), strict=True):
            gradient = torch.ops.aten.threshold_backward(product(gradient, weight.T, None), active, 0)
        return product(gradient, ctx.weights[0].T, None), None


def _is_linear(layer: Any) -> bool:
    return type(layer) is nn.Linear and matmul.suits_onednn(layer.weight, list(layer.parameters()))


def _ends_in_linear_and_relu(groups: list[list[Any]]) -> bool:
    return len(groups) > 1 and _is_linear(groups[-2][-1]) and type(groups[-1][-1]) is nn.ReLU


def _in_turn(steps: list[Callable[[Any], Any]], input: Any) -> Any:  # the name is that of `nn.Sequential`
    for step in steps:
        input = step(input)
    return input
