"""A smoothed backward pass, in which ReLUs that are just off still show in the gradient.

A ReLU network is flat in every direction that only an inactive unit looks at, so its true gradient cannot
see a unit that a small perturbation would switch on. Robust training leaves many such units. Here the forward
values stay exact, and the slope of relu(z) is taken to be sigmoid(z / t + j e). Without the second term that
is the derivative of a softplus. The temperature t is a share of the spread of that input's own
pre-activations in the layer. The jitter j scales a normal number e that each unit draws once per run, which
makes the run favour its own pattern of active units.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from advgeom.attacks import row_noise

RELUS = (torch.relu, Tensor.relu, functional.relu)
RELUS_IN_PLACE = (torch.relu_, Tensor.relu_)
SPREAD_STRIDE = 3  # every third row and column of a feature map is enough to measure the spread


class Smoothing(NamedTuple):
    """How much a backward pass is smoothed. A temperature of 0 gives the true gradient."""

    temperature: float = 0
    jitter: float = 0


TRUE_GRADIENT = Smoothing()


class SmoothedBackward(TorchFunctionMode):
    """Smooths the gradient of each ReLU, as a module or a function, whose first axis is the batch.

    `keys` holds each row's source of random numbers.
    """

    def __init__(self, smoothing: Smoothing, keys: Tensor) -> None:
        super().__init__()
        self.smoothing = smoothing
        self.keys = keys
        self.layers = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and (func in RELUS or func in RELUS_IN_PLACE):
            z = args[0]
            if z.requires_grad and z.shape[:1] == self.keys.shape:
                in_place = func in RELUS_IN_PLACE or kwargs.get("inplace", False)
                return _ReluWithSlope.apply(z, self._slope(z.detach()), in_place)
        return func(*args, **kwargs)

    def _slope(self, z: Tensor) -> Tensor:
        temperature = (self.smoothing.temperature * _spread(z)).clamp_min_(torch.finfo(z.dtype).tiny)
        scaled = z * temperature.reciprocal_().view(-1, *[1] * (z.ndim - 1))
        self.layers += 1
        if self.smoothing.jitter:
            keys = row_noise.fork(self.keys, -self.layers - 1).to(z.device)
            noise = row_noise.draw(keys, z[0].numel(), torch.float32, normal=True)
            scaled.add_(noise.view(z.shape), alpha=self.smoothing.jitter)
        return scaled.sigmoid_()


class _ReluWithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, slope: Tensor, in_place: bool) -> Tensor:
        ctx.save_for_backward(slope)
        if not in_place:
            return z.relu()
        ctx.mark_dirty(z)
        return z.relu_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * gradient, None, None


def _spread(z: Tensor) -> Tensor:
    """Return the standard deviation of each row, or its size where it has a single value."""
    if z.ndim == 4:
        z = z[:, :, ::SPREAD_STRIDE, ::SPREAD_STRIDE].permute(0, 2, 3, 1)
    values = z.reshape(len(z), -1)
    if values.shape[1] == 1:
        return values[:, 0].abs()
    return (values - values.mean(1, keepdim=True)).square_().mean(1).sqrt_()
