"""A faster copy of a network, for searching and for computing activations.

Every rewrite computes the same function on any input, up to rounding: the channels-last layout, quicker
forms of single layers and of stacks of dense ones, and a batch norm folded into the convolution before it,
where nothing else can see the value between them. A convolution's gradient may be coarser than the model's
own. The user's model is never touched, and the copy never decides whether an attack has succeeded.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from advgeom.core import matmul
from advgeom.core.private_api import has_forward_hooks, is_compiled
from advgeom.models import attention
from advgeom.models.borrowing import Model, owner
from advgeom.models.classifier import OpenClassifier
from advgeom.models.converted import in_torch
from advgeom.models.convolution import FixedConvolution, channels_last
from advgeom.models.dense import join_dense_layers
from advgeom.models.folding import fold_batch_norms
from advgeom.models.layers import Layer, capture
from advgeom.models.open_model import differentiate
from advgeom.models.preprocessing import root

WIDE_LAYER = 1 << 13  # weights from which a linear layer can repay the costlier call in `matmul`
ROUNDING = 1e-5  # the most by which the copy's values may differ on the sample, as a share of the largest
GRADIENT_ERROR = 0.05  # the same for a bold copy's gradient, as a share of its length


def optimised_copy(original: OpenClassifier, layers: Sequence[Layer] = ()) -> OpenClassifier:
    """Return a faster classifier with the same logits, or the same activations at `layers`.

    The result is `original` itself where nothing can be gained. A copy is built once per open classifier.
    """
    wanted = tuple(layers)
    if wanted not in original.optimised_copies:
        original.optimised_copies[wanted] = _build(in_torch(original), wanted)
    if original.optimised_copies[wanted] is original.model:
        return original
    fast = copy.copy(original)
    fast.model = original.optimised_copies[wanted]
    return fast


def prefers_channels_last(classifier: OpenClassifier) -> bool:
    """Say whether a copy puts the channels last, where convolution and pooling run several times faster."""
    parts = owner(classifier.model).modules()
    return classifier.sample.ndim == 4 and any(type(part) is nn.Conv2d for part in parts)


def _build(classifier: OpenClassifier, layers: Sequence[Layer]) -> Model:
    """Return the first copy that runs and agrees on the sample, or else the model itself."""
    model = classifier.model
    images = prefers_channels_last(classifier)
    if not isinstance(model, nn.Module) or classifier.dtype != torch.float32 or _is_observed(model):
        return model
    if not (images or any(_is_wide(part) or attention.suits(part) for part in model.modules())):
        return model
    expected = _answers(classifier, model, layers)
    for bold, replace_views in product((True, False), (False, True)) if images else [(False, False)]:
        with suppress(Exception):  # any model may be here, also one that cannot be copied
            fast = _rewrite(model, layers, bold=bold)
            if images:  # a weak reference, or the copied weights would wait for a full collection
                forward = vars(fast).get("forward") or partial(type(fast).forward, weakref.proxy(fast))
                fast.forward = partial(_run_channels_last, forward, replace_views)
            if _answers(classifier, fast, layers).agree_with(expected, bold=bold):
                return fast
    return model


class _Answers(NamedTuple):
    """What a model gives for the sample: logits or activations, and the gradient if it has one."""

    values: list[Tensor]
    gradient: Tensor | None = None

    def agree_with(self, expected: "_Answers", *, bold: bool) -> bool:
        """Ask for a gradient too, since a custom backward pass may fail on the other layout."""
        pairs = zip(expected.values, self.values, strict=True)
        if not all((got - want).abs().max() <= ROUNDING * want.abs().max() for want, got in pairs):
            return False
        if expected.gradient is None or self.gradient is None:
            return expected.gradient is None
        want, got = expected.gradient.nan_to_num(0, 0, 0), self.gradient.nan_to_num(0, 0, 0)
        return not bold or bool((got - want).norm() <= GRADIENT_ERROR * want.norm())


def _answers(classifier: OpenClassifier, model: Model, layers: Sequence[Layer]) -> _Answers:
    def logits(x: Tensor) -> Tensor:
        return classifier.read(classifier.bind(model), x.clone()).logits

    if layers:
        return _Answers(capture(model, classifier.sample, layers))
    # The plain pass comes last, since a model that keeps a tensor with a graph cannot be copied.
    gradient = differentiate(lambda x: logits(x)[:, :2].diff(), classifier.sample)
    return _Answers([logits(classifier.sample)], gradient)


def _is_wide(part: nn.Module) -> bool:
    """Say whether this is a linear layer whose product with a large batch `matmul` can speed up."""
    if not matmul.AVAILABLE or type(part) is not nn.Linear:
        return False
    return part.weight.is_cpu and part.weight.numel() >= WIDE_LAYER


def _is_observed(model: nn.Module) -> bool:
    """Say whether a hook, a compiler or a replaced `forward` expects to see every pass."""
    return any(
        has_forward_hooks(part) or is_compiled(part) or "forward" in vars(part) for part in model.modules()
    )


def _rewrite(model: nn.Module, layers: Sequence[Layer], *, bold: bool) -> Any:
    """Copy the model, sharing its weights. Only a `bold` copy folds batch norms and has coarse gradients."""
    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    fast = copy.deepcopy(model, shared)
    kept = {root(fast).get_submodule(layer.site[0]) for layer in layers}
    for part in fast.modules():
        if bold:
            fold_batch_norms(part, kept, coarse=not layers)
        _rewrite_layer(part, coarse=bold and not layers)
        if not layers:
            join_dense_layers(part)
    return fast


def _rewrite_layer(part: Any, *, coarse: bool) -> None:
    if FixedConvolution.suits(part):
        part.forward = FixedConvolution(part, coarse=coarse)
    elif attention.suits(part):
        part.forward = partial(attention.attend, weakref.proxy(part))
    elif _is_wide(part):
        part.forward = partial(matmul.linear, weight=part.weight, bias=part.bias)
    elif type(part) is nn.MaxPool2d and repr(part) == repr(nn.MaxPool2d(2)) and not part.return_indices:
        vars(part)["forward"] = _max_pool_by_two


def _max_pool_by_two(x: Tensor) -> Tensor:
    """Pool without noting where each maximum was, which torch always does and only a gradient needs."""
    if x.requires_grad or x.shape[-1] % 2 or x.shape[-2] % 2:
        return nn.functional.max_pool2d(x, 2)
    rows = x[..., ::2, :].maximum(x[..., 1::2, :])
    return rows[..., ::2].maximum(rows[..., 1::2])


class ViewAsReshape(TorchFunctionMode):
    """`x.view(n, -1)`, common in user code, raises on channels-last tensors, and `reshape` does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (Tensor.reshape if func is Tensor.view else func)(*args, **(kwargs or {}))


def _run_channels_last(
    forward: Callable[..., Any], replace_views: bool, x: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    with ViewAsReshape() if replace_views else nullcontext():
        return forward(channels_last(x), *args, **kwargs)
