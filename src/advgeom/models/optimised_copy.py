"""A faster copy of a network, for searching and for computing activations.

Every rewrite computes the same function on any input, up to rounding: the channels-last layout, quicker
forms of single layers, and a batch norm folded into the convolution before it in an `nn.Sequential`, where
nothing else can see the value between them. The user's model is never touched, and the copy never decides
whether an attack has succeeded.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode

from advgeom.core import matmul
from advgeom.core.private_api import has_forward_hooks, is_compiled
from advgeom.models import gray_convolution
from advgeom.models.borrowing import Model, owner
from advgeom.models.classifier import OpenClassifier
from advgeom.models.converted import in_torch
from advgeom.models.layers import Layer, capture
from advgeom.models.open_model import differentiate

WIDE_LAYER = 1 << 13  # weights from which a linear layer can repay the costlier call in `matmul`
ROUNDING = 1e-5  # the most by which the copy's values may differ on the sample, as a share of the largest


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

    def logits(model: Model, x: Tensor) -> Tensor:
        return classifier.read(classifier.bind(model), x.clone()).logits

    def values(model: Model) -> list[Tensor]:
        if layers:
            return capture(model, classifier.sample, layers)
        return [logits(model, classifier.sample)]

    def has_gradient(model: Model) -> bool:
        """A custom backward pass may fail on the other layout, which would look like a flat model."""
        return differentiate(partial(logits, model), classifier.sample) is not None

    model = classifier.model
    channels_last = prefers_channels_last(classifier)
    if not isinstance(model, nn.Module) or classifier.dtype != torch.float32 or _is_observed(model):
        return model
    if not (channels_last or any(map(_is_wide, model.modules()))):
        return model
    expected = values(model)
    for replace_views in (False, True) if channels_last else (False,):
        with suppress(Exception):  # any model may be here, also one that cannot be copied
            fast = _rewrite(model, fold=not layers)
            if channels_last:  # a weak reference, or the copied weights would wait for a full collection
                fast.forward = partial(_run_channels_last, WeakMethod(fast.forward), replace_views)
            pairs = zip(expected, values(fast), strict=True)
            agrees = all((got - want).abs().max() <= ROUNDING * want.abs().max() for want, got in pairs)
            if agrees and (layers or has_gradient(fast) or not has_gradient(model)):
                return fast
    return model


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


def _rewrite(model: nn.Module, fold: bool) -> Any:
    """Copy the model, sharing all weights but those of its convolutions, and rewrite its layers."""
    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    fast = copy.deepcopy(model, shared)
    for part in fast.modules():
        if fold and part is not fast:
            _fold_batch_norms(part)
        _rewrite_layer(part)
    if not fold:
        return fast
    return nn.Sequential(*_folded(fast)) if _is_plain_sequence(fast) else fast


def _rewrite_layer(part: Any) -> None:
    kind = type(part)
    if kind is nn.Conv2d:
        part.weight = nn.Parameter(_channels_last(part.weight), requires_grad=False)
        if gray_convolution.suits(part):
            part.forward = gray_convolution.forward_of(part)
    elif _is_wide(part):
        part.forward = partial(matmul.linear, weight=part.weight, bias=part.bias)
    elif kind is nn.MaxPool2d and repr(part) == repr(nn.MaxPool2d(2)) and not part.return_indices:
        part.forward = _max_pool_by_two


def _is_plain_sequence(part: nn.Module) -> bool:
    return isinstance(part, nn.Sequential) and type(part).forward is nn.Sequential.forward


def _fold_batch_norms(part: Any) -> None:
    """Give a sequence a forward pass with folded layers. Its own stay as they are, for any other caller."""
    if _is_plain_sequence(part) and len(layers := _folded(part)) < len(part):
        part.forward = nn.Sequential(*layers).forward


def _folded(sequence: Any) -> list[nn.Module]:
    """List a sequence's layers, with one new convolution in place of each that a batch norm follows."""
    layers: list[Any] = []
    for layer in sequence:
        has_statistics = type(layer) is nn.BatchNorm2d and layer.running_mean is not None
        if has_statistics and not layer.training and layers and type(layers[-1]) is nn.Conv2d:
            plain = copy.copy(layers[-1])
            vars(plain).pop("forward", None)
            layers[-1] = fuse_conv_bn_eval(plain, layer)
            _rewrite_layer(layers[-1])
        else:
            layers.append(layer)
    return layers


def _max_pool_by_two(x: Tensor) -> Tensor:
    """Pool without noting where each maximum was, which torch always does and only a gradient needs."""
    if x.requires_grad or x.shape[-1] % 2 or x.shape[-2] % 2:
        return nn.functional.max_pool2d(x, 2)
    rows = x[..., ::2, :].maximum(x[..., 1::2, :])
    return rows[..., ::2].maximum(rows[..., 1::2])


def _channels_last(x: Tensor) -> Tensor:
    """Unlike `contiguous`, this also sets the strides of a single channel, which decide the layout."""
    return x.to(memory_format=torch.channels_last, copy=True)


class ViewAsReshape(TorchFunctionMode):
    """`x.view(n, -1)`, common in user code, raises on channels-last tensors, and `reshape` does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (Tensor.reshape if func is Tensor.view else func)(*args, **(kwargs or {}))


def _run_channels_last(
    forward: Callable[[], Any], replace_views: bool, x: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    with ViewAsReshape() if replace_views else nullcontext():
        return forward()(_channels_last(x), *args, **kwargs)
