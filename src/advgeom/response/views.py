"""Parts of a model as response functions: the neurons of a layer, or the margins of its classes."""

import math

import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.models.borrowing import Model, borrowed, owner
from advgeom.models.layers import Layer, capture, list_layers
from advgeom.models.outputs import OutputReader, Selector

POSITIONS = ("centre", "mean", "all")


def at_layer(model: Model, layer: str, *, position: str = "centre") -> nn.Module:
    """The function from inputs to the (n, neurons) activations of one layer. Later layers do not run.

    In a layer with positions, a neuron is a channel at the "centre" position or its "mean" over
    positions; with "all", every value is a neuron. Channels are the first axis, except in the
    (tokens, features) layers of a model without 1-D convolutions.
    """
    if position not in POSITIONS:
        raise AdvgeomError(f"position is {position!r}. Choose from {', '.join(POSITIONS)}.")
    return _LayerView(model, layer, position)


def margins(model: Model, *, output: Selector = None) -> nn.Module:
    """The function from inputs to (n, classes): each class's logit less the largest of the others."""
    return _MarginView(model, output)


def behind(response: Model) -> Model:
    """The user's model, if `response` is a view of one."""
    return response.model if isinstance(response, _View) else response


class _View(nn.Module):
    """Holds the user's module as a submodule, so that its device and type can be read off the view."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.owner, self.model = owner(model), model


class _LayerView(_View):
    def __init__(self, model: Model, name: str, position: str) -> None:
        super().__init__(model)
        self.name, self.position = name, position
        self.found: dict[torch.Size, Layer] = {}
        self.tokens = not any(isinstance(part, nn.Conv1d) for part in self.owner.modules())

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] not in self.found:
            with borrowed(self.model):
                calls = list_layers(self.model, x.detach(), [self.name])
            if len(calls) > 1:
                names = ", ".join(repr(call.name) for call in calls)
                raise AdvgeomError(f"Layer {self.name!r} runs {len(calls)} times. Name one of {names}.")
            self.found[x.shape[1:]] = calls[0]
        (values,) = capture(self.model, x, [self.found[x.shape[1:]]])
        if values.ndim <= 2 or self.position == "all":
            return values.reshape(len(x), -1)
        values = values.mT if values.ndim == 3 and self.tokens else values
        if self.position == "mean":
            return values.flatten(2).mean(2)
        while values.ndim > 2:
            values = values[..., values.shape[-1] // 2]
        return values


class _MarginView(_View):
    def __init__(self, model: Model, output: Selector) -> None:
        super().__init__(model)
        self.output = output
        self.read: OutputReader | None = None

    def forward(self, x: Tensor) -> Tensor:
        self.read = self.read or OutputReader(self.model, x.detach().clone(), self.output)
        logits = self.read(self.model, x).logits
        best, winner = logits.max(1, keepdim=True)
        second = logits.scatter(1, winner, -math.inf).amax(1, keepdim=True)
        return logits - best.expand_as(logits).scatter(1, winner, second)
