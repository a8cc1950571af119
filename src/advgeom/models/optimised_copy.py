"""A faster stand-in for a network: channels-last layout, folded batch norm, and quicker common layers.

The user's model is never touched. A stand-in is used only if it gives the same values, and attacks
confirm their results on the model itself.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from itertools import chain, product
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from advgeom.core import matmul as products
from advgeom.models import gray_convolution
from advgeom.models.borrowing import Model, owner
from advgeom.models.classifier import OpenClassifier
from advgeom.models.layers import Layer, capture

WIDE = 1 << 13  # weights


def accelerated(original: OpenClassifier, layers: Sequence[Layer] = ()) -> OpenClassifier:
    """A classifier with the same logits, or else the same activations at `layers`: faster if possible."""
    wanted, fast = tuple(layers), copy.copy(original)
    if wanted not in original.stand_ins:
        original.stand_ins[wanted] = _choose(original, wanted)
    fast.model = original.stand_ins[wanted]
    return original if fast.model is original.model else fast


def turns(net: OpenClassifier) -> bool:
    """Whether a stand-in puts the channels last, where convolution and pooling run several times faster."""
    return net.sample.ndim == 4 and any(type(part) is nn.Conv2d for part in owner(net.model).modules())


def _choose(net: OpenClassifier, layers: Sequence[Layer]) -> Model:
    def shown(model: Model) -> list[Tensor]:
        return capture(model, net.sample, layers) if layers else [net.read(model, net.sample.clone())]

    model, turned = net.model, turns(net)
    if not isinstance(model, nn.Module) or net.dtype != torch.float32 or net.passes > 1 or _watched(model):
        return model
    if not (turned or any(map(_wide, model.modules()))):
        return model
    expected, normed = shown(model), any(type(part) is nn.BatchNorm2d for part in model.modules())
    folds = (True, False) if turned and normed and not layers else (False,)
    for fold, lenient in product(folds, (False, True)[: 1 + turned]):
        # Any model may be here: one that cannot be copied, or fails in the new layout, stays as it is.
        with suppress(Exception):
            twin = _rebuild(model, net.sample, fold)
            if turned:  # a cycle would keep the copied weights until the next full collection
                twin.forward = partial(_turned, WeakMethod(twin.forward), lenient)
            pairs = zip(expected, shown(twin), strict=True)
            if all((b - a).abs().max() <= 1e-5 * a.abs().max() for a, b in pairs):
                return twin
    return model


def _wide(part: nn.Module) -> bool:
    """A linear layer whose product with a large batch `products` can speed up."""
    return (
        products.AVAILABLE and type(part) is nn.Linear and part.weight.is_cpu and part.weight.numel() >= WIDE
    )


def _watched(model: nn.Module) -> bool:
    """Whether a hook, a compiler or a replaced `forward` expects to see every pass."""
    return any(
        part._forward_hooks
        or part._forward_pre_hooks
        or hasattr(part, "_orig_mod")
        or "forward" in vars(part)
        for part in model.modules()
    )


def _rebuild(model: nn.Module, sample: Tensor, fold: bool) -> Any:
    """A copy that shares all weights except those of its convolutions."""
    twin: Any = copy.deepcopy(model, {id(t): t for t in chain(model.parameters(), model.buffers())})
    for conv, norm in _foldable(twin, sample) if fold else ():
        statistics = norm.running_mean, norm.running_var, norm.eps
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, *statistics, norm.weight, norm.bias
        )
        norm.forward = lambda x: x
    for part in twin.modules():
        kind = type(part)
        if kind is nn.Conv2d:
            part.weight = nn.Parameter(_channels_last(part.weight), requires_grad=False)
            if gray_convolution.suits(part):
                part.forward = gray_convolution.forward_of(part)
        elif _wide(part):
            part.forward = partial(products.linear, weight=part.weight, bias=part.bias)
        elif kind is nn.MaxPool2d and repr(part) == repr(nn.MaxPool2d(2)) and not part.return_indices:
            part.forward = _halved
    return twin


def _halved(x: Tensor) -> Tensor:
    """Max-pooling by two. torch's also notes where each maximum was, which only a gradient needs."""
    if x.requires_grad or x.shape[-1] % 2 or x.shape[-2] % 2:
        return nn.functional.max_pool2d(x, 2)
    rows = x[..., ::2, :].maximum(x[..., 1::2, :])
    return rows[..., ::2].maximum(rows[..., 1::2])


def _foldable(model: nn.Module, sample: Tensor) -> Iterator[tuple[Any, Any]]:
    """Each batch norm whose input is a convolution's untouched output, both being called once."""
    calls: list[tuple[Any, Tensor, int, Tensor]] = []
    with ExitStack() as hooks:
        for part in model.modules():
            if type(part) in (nn.Conv2d, nn.BatchNorm2d):
                record = lambda module, args, out: calls.append((module, args[0], args[0]._version, out))  # noqa: E731
                hooks.enter_context(part.register_forward_hook(record))
        model(sample.clone())
    counts = Counter(module for module, *_ in calls)
    makers = {id(out): module for module, *_, out in calls if type(module) is nn.Conv2d}
    for norm, given, edits, _ in calls:
        conv = makers.get(id(given))
        stored = type(norm) is nn.BatchNorm2d and norm.running_mean is not None
        if stored and edits == 0 and counts[norm] == counts[conv] == 1:
            yield conv, norm


def _channels_last(x: Tensor) -> Tensor:
    """Unlike `contiguous`, this also sets the strides of a single channel, which decide the layout."""
    return x.to(memory_format=torch.channels_last, copy=True)


class _ViewAsReshape(TorchFunctionMode):
    """`x.view(n, -1)`, common in user code, raises on channels-last tensors, and `reshape` does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (Tensor.reshape if func is Tensor.view else func)(*args, **(kwargs or {}))


def _turned(forward: Any, lenient: bool, x: Tensor) -> Any:
    with _ViewAsReshape() if lenient else nullcontext():
        return forward()(_channels_last(x))
