"""A faster stand-in for a convolutional network: channels-last layout and folded batch norm.

The user's model is never touched. A stand-in is used only if it gives the same logits, and attacks
confirm their results on the model itself.
"""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from advgeom.core import gray_convolution
from advgeom.core.classifier import Classifier


def accelerated(original: Classifier) -> Classifier:
    """A classifier that computes the same function, faster where that is possible."""
    model = original.model
    if not isinstance(model, nn.Module) or not _suits(model, original.sample):
        return original
    expected = original(original.sample)
    for fold, lenient in ((True, False), (True, True), (False, False), (False, True)):
        # Any model may be here: one that cannot be copied, or fails in the new layout, stays as it is.
        with suppress(Exception):
            fast = copy.copy(original)
            fast.model = _ChannelsLast(_rebuild(model, original.sample, fold), lenient)
            if (fast(original.sample) - expected).abs().max() <= 1e-5 * expected.abs().max():
                return fast
    return original


def _suits(model: nn.Module, sample: Tensor) -> bool:
    """Float32 images through plain convolutions, with no hooks that expect to see every pass."""
    parts = list(model.modules())
    return (
        sample.ndim == 4
        and sample.dtype == torch.float32
        and any(type(part) is nn.Conv2d for part in parts)
        and not any(
            part._forward_hooks or part._forward_pre_hooks or hasattr(part, "_orig_mod") for part in parts
        )
    )


def _rebuild(model: nn.Module, sample: Tensor, fold: bool) -> nn.Module:
    """A copy that shares all weights except those of its convolutions."""
    twin = copy.deepcopy(model, {id(t): t for t in chain(model.parameters(), model.buffers())})
    for conv, norm in _foldable(twin, sample) if fold else ():
        statistics = norm.running_mean, norm.running_var, norm.eps
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, *statistics, norm.weight, norm.bias
        )
        norm.forward = lambda x: x
    for conv in twin.modules():
        if type(conv) is nn.Conv2d:
            conv.weight = nn.Parameter(_channels_last(conv.weight), requires_grad=False)
            if gray_convolution.suits(conv):
                conv.forward = gray_convolution.forward_of(conv)  # type: ignore[method-assign,assignment]
    return twin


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


class _ChannelsLast:
    def __init__(self, model: nn.Module, lenient: bool) -> None:
        self.model, self.lenient = model, lenient

    def __call__(self, x: Tensor) -> Any:
        if not self.lenient:
            return self.model(_channels_last(x))
        with _ViewAsReshape():
            return self.model(_channels_last(x))
