"""Parts of a model as response functions: the neurons of a layer, or the margins of its classes."""

import math

import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.models.borrowing import Model, borrowed, owner
from advgeom.models.classifier import as_classifier, unwrapped
from advgeom.models.layers import Layer, capture, list_layers
from advgeom.models.outputs import OutputReader, Selector

POSITIONS = ("centre", "mean", "all")


def at_layer(model: Model, layer: str, *, position: str = "centre") -> nn.Module:
    """Make a response function of one layer's activations. Later layers do not run.

    Parameters
    ----------
    model
        A module or a `Classifier`.
    layer
        The name of a leaf module or a block, as in `named_modules()`.
    position
        What a neuron is in a layer with positions: a channel at the "centre" position, a channel's "mean"
        over positions, or with "all" every single value. Channels are the first axis, except in the
        (tokens, features) layers of a model without 1-D convolutions.

    Returns
    -------
    nn.Module
        The function from (n, ...) inputs to (n, neurons) activations.

    Raises
    ------
    AdvgeomError
        If `position` is unknown. The first call raises it if the layer does not run exactly once.

    Examples
    --------
    >>> model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(), nn.Flatten())
    >>> at_layer(model, "1")(torch.ones(2, 1, 8, 8)).shape
    torch.Size([2, 3])
    """
    if position not in POSITIONS:
        raise AdvgeomError(f"position is {position!r}. Choose from {', '.join(POSITIONS)}.")
    return _LayerView(unwrapped(model), layer, position)


def margins(model: Model, *, output: Selector = None) -> nn.Module:
    """Make a response function of a classifier's margins, m_i = z_i - max_{j != i} z_j for logits z.

    Parameters
    ----------
    model
        A module, a function or a `Classifier`.
    output
        Where the class scores are in the model's output: an index, a key or a function.

    Returns
    -------
    nn.Module
        The function from (n, ...) inputs to (n, classes) margins.

    Raises
    ------
    AdvgeomError
        If the model cannot be called. The first call raises it if the output holds no class scores.

    Examples
    --------
    >>> margins(nn.Identity())(torch.tensor([[1.0, 5.0, 3.0]]))
    tensor([[-4.,  2., -2.]])
    """
    classifier = as_classifier(model, output)
    if classifier.multi_label or classifier.reject is not None:
        raise AdvgeomError(
            "Margins need one plain class per input. Pass the model without its goal's options."
        )
    return _MarginView(classifier.model, classifier.output)


def between(before: nn.Module, response: Model, after: nn.Module) -> nn.Module:
    """Make the response function after(response(before(x))), which is still a view of the same model."""
    return _ComposedView(before, response, after)


def model_behind(response: Model) -> Model:
    """Return the user's model if `response` is a view of one, and otherwise `response` itself."""
    return response.model if isinstance(response, _View) else response


class _View(nn.Module):
    """Holds the user's module as a submodule, so that its device and type can be read off the view."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.owner = owner(model)
        self.model = model


class _LayerView(_View):
    def __init__(self, model: Model, name: str, position: str) -> None:
        super().__init__(model)
        self.name = name
        self.position = position
        self.layer_by_input_shape: dict[torch.Size, Layer] = {}
        self.has_tokens = not any(isinstance(part, nn.Conv1d) for part in self.owner.modules())

    def forward(self, x: Tensor) -> Tensor:
        (values,) = capture(self.model, x, [self._layer(x)])
        if values.ndim <= 2 or self.position == "all":
            return values.reshape(len(x), -1)
        if values.ndim == 3 and self.has_tokens:
            values = values.mT
        if self.position == "mean":
            return values.flatten(2).mean(2)
        while values.ndim > 2:
            values = values[..., values.shape[-1] // 2]
        return values

    def _layer(self, x: Tensor) -> Layer:
        """Find the named layer, which takes a few passes the first time that inputs of a shape come."""
        if x.shape[1:] not in self.layer_by_input_shape:
            with borrowed(self.model):
                calls = list_layers(self.model, x.detach(), [self.name])
            if len(calls) > 1:
                names = ", ".join(repr(call.name) for call in calls)
                raise AdvgeomError(f"Layer {self.name!r} runs {len(calls)} times. Name one of {names}.")
            self.layer_by_input_shape[x.shape[1:]] = calls[0]
        return self.layer_by_input_shape[x.shape[1:]]


class _ComposedView(_View):
    def __init__(self, before: nn.Module, response: Model, after: nn.Module) -> None:
        super().__init__(model_behind(response))
        self.before = before
        self.response = response
        self.after = after

    def forward(self, x: Tensor) -> Tensor:
        return self.after(self.response(self.before(x)))


class _MarginView(_View):
    def __init__(self, model: Model, output: Selector) -> None:
        super().__init__(model)
        self.output = output
        self.read: OutputReader | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.read is None:
            self.read = OutputReader(self.model, x.detach().clone(), self.output)
        logits = self.read(self.model, x).logits
        highest, winner = logits.max(1, keepdim=True)
        second_highest = logits.scatter(1, winner, -math.inf).amax(1, keepdim=True)
        return logits - highest.expand_as(logits).scatter(1, winner, second_highest)
