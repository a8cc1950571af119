"""Listing, selecting and capturing the layers of any model, through forward hooks."""

import difflib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from advgeom.core.errors import AdvgeomError
from advgeom.core.private_api import write_count
from advgeom.core.validation import as_tensor
from advgeom.models.borrowing import Model
from advgeom.models.preprocessing import root

Site = tuple[str, int]  # a module's name and which of its calls is meant, counting from 1
INPUT: Site = ("", 0)
OUTPUT: Site = ("", 1)

GRAPH_MODULES = (torch.jit.ScriptModule, torch.fx.GraphModule)
SUGGESTIONS = 4  # near names to offer for a misspelt layer
EXAMPLES = 8  # names to offer if none is near


@dataclass(frozen=True)
class Layer:
    """The model's input, or what one call of one module returns. Of several values it is the first tensor.

    Attributes
    ----------
    name
        As in `named_modules()`, with "#1", "#2" and so on for a module that is called more than once.
    kind
        The name of the module's class.
    shape
        The shape of the activations for one input.
    leaf
        Whether the call ran no other module.
    site
        The module's name, and which of its calls this is.
    origin
        The site that first returned these very values. It is an earlier one if this layer only passes them
        on, as a dropout or a flatten does.
    axis
        The axis on which the module puts the batch.
    interleaved
        Whether that axis merges steps and inputs with the steps outermost, as a sequence model's may.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    leaf: bool
    site: Site
    origin: Site
    axis: int = 0
    interleaved: bool = False

    @property
    def batch_first(self) -> bool:
        """Whether each input's activations lie together, in the order of the inputs."""
        return self.axis == 0 and not self.interleaved

    def arrange(self, value: Tensor, n: int) -> Tensor:
        """Rearrange the module's output for `n` inputs to the shape (n, *shape)."""
        value = value.movedim(self.axis, 0)
        if len(value) == n:
            return value
        if self.interleaved:
            return value.unflatten(0, (-1, n)).transpose(0, 1)
        return value.unflatten(0, (n, -1))


def list_layers(model: Model, sample: Tensor, names: str | Iterable[str] | None = None) -> list[Layer]:
    """List a model's layers in the order in which they run.

    A module that never runs, or whose output has no batch axis, is not a layer.

    Parameters
    ----------
    model
        A borrowed model.
    sample
        A batch of one or more inputs, on the device and in the type that the model takes.
    names
        The layers to select: names of modules or of whole blocks, "input", "output", shell patterns such as
        "layer3.?" or "*relu", or "leaves". A module's name stands for all its calls. The default is
        "leaves", which means the input and every module that calls no other.

    Returns
    -------
    list of Layer
        The selected layers.

    Raises
    ------
    AdvgeomError
        If a name selects nothing, or if no modules can be seen inside the model.

    Examples
    --------
    >>> model = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
    >>> [(layer.name, layer.shape) for layer in list_layers(model, torch.ones(1, 4))]
    [('input', (4,)), ('0', (3,)), ('1', (3,))]
    """
    layers = _all_layers(model, sample)
    if names is not None:
        return _select(model, layers, [names] if isinstance(names, str) else list(names))
    leaves = [layer for layer in layers if layer.leaf]
    if len(leaves) == 1:
        raise AdvgeomError(
            f"No layers can be seen inside a {type(model).__name__}. Pass the nn.Module itself, not a "
            "function, TorchScript or a compiled copy (for an exported program, torch.export.unflatten "
            'it), or ask only for the layers "input" and "output".'
        )
    return leaves


def visit(model: Model, x: Tensor, layers: Sequence[Layer], receive: Callable[[Layer, Tensor], Any]) -> None:
    """Run the model only as far as the last of `layers`, and hand each one's activations to `receive`.

    Parameters
    ----------
    model
        A borrowed model.
    x
        A batch of n inputs, which the model may overwrite.
    layers
        Layers from `list_layers`.
    receive
        Called with each layer and its activations, of shape (n, *shape). They are not copied, so the model
        may overwrite them once it returns.

    Raises
    ------
    AdvgeomError
        If a layer does not run for these inputs, or has another size than when it was listed.
    """
    waiting = {layer.site: layer for layer in layers}

    def arrive(site: Site, value: Tensor | None) -> None:
        if value is None or site not in waiting:
            return
        layer = waiting.pop(site)
        if value.numel() != len(x) * torch.Size(layer.shape).numel():
            raise AdvgeomError(
                f"Layer {layer.name!r} has shape {tuple(value.shape)} for {len(x)} inputs, but had "
                f"{layer.shape} per input before. Choose layers whose size does not depend on the input."
            )
        receive(layer, layer.arrange(value, len(x)).reshape(len(x), *layer.shape))
        if not waiting:
            raise _StopPass

    with suppress(_StopPass):
        _hooked_pass(model, x, {site[0] for site in waiting}, arrive)
    if waiting:
        raise AdvgeomError(
            f"Layer {next(iter(waiting.values())).name!r} runs for some inputs only. Leave it out."
        )


def capture(model: Model, x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
    """Return a copy of each layer's activations.

    Parameters
    ----------
    model, x, layers
        As for `visit`, but `x` is left as it is.

    Returns
    -------
    list of Tensor
        One tensor of shape (n, *shape) per layer. They are differentiable in `x` if autograd is on.

    Raises
    ------
    AdvgeomError
        As for `visit`.
    """
    copies: dict[Layer, Tensor] = {}
    visit(model, x.clone(), layers, lambda layer, value: copies.update({layer: value.clone()}))
    return [copies[layer] for layer in layers]


def first_tensor(output: Any) -> Tensor | None:
    """Find the first tensor of floats in what a module returns, which may be nested tuples and dicts."""
    if isinstance(output, Tensor):
        return output if output.is_floating_point() and not output.is_nested else None
    if isinstance(output, Mapping):
        output = list(output.values())
    tensors = map(first_tensor, output if isinstance(output, tuple | list) else ())
    return next((tensor for tensor in tensors if tensor is not None), None)


class _StopPass(BaseException):
    """Ends a pass early. It is no `Exception`, so that a model's own `except Exception` lets it through."""


@dataclass(frozen=True)
class _Call:
    """What one call of a module returned. `origin` and `leaf` are as in `Layer`."""

    output: Tensor
    origin: Site
    leaf: bool


def _select(model: Model, layers: Sequence[Layer], wanted: Sequence[str]) -> list[Layer]:
    known = list(dict.fromkeys(name for layer in layers for name in (layer.name, layer.site[0]) if name))
    if not wanted:
        examples = ", ".join(known[:EXAMPLES])
        raise AdvgeomError(f"The list of layers is empty. Name some of {examples}, or pass None.")
    chosen: set[str] = set()
    for name in wanted:
        if name in known:
            matches = [name]
        elif name == "leaves":
            matches = [layer.name for layer in layers if layer.leaf]
        else:
            matches = [one for one in known if fnmatchcase(one, str(name))]
        if not matches:
            raise _unknown_layer(model, name, known)
        chosen.update(matches)
    return [layer for layer in layers if layer.name in chosen or layer.site[0] in chosen]


def _unknown_layer(model: Model, name: str, known: Sequence[str]) -> AdvgeomError:
    exists = name in dict(root(model).named_modules())
    problem = "never runs, or returns no batch of numbers" if exists else "is not in the model"
    near = difflib.get_close_matches(str(name), known, n=SUGGESTIONS, cutoff=0.5) or known[:EXAMPLES]
    return AdvgeomError(f"Layer {name!r} {problem}. Did you mean {', '.join(map(repr, near))}?")


def _hookable_modules(model: Model) -> dict[str, nn.Module]:
    """Return the submodules by name, except TorchScript and those that only compute another's weights."""
    modules = dict(root(model).named_modules())
    parametrisations = (part for part in modules.values() if isinstance(part, ParametrizationList))
    hidden = {inner for part in parametrisations for inner in part.modules()}
    return {
        name: part
        for name, part in modules.items()
        if name and part not in hidden and not isinstance(part, torch.jit.ScriptModule)
    }


def _hooked_pass(
    model: Model, x: Tensor, names: Iterable[str], arrive: Callable[[Site, Tensor | None], None]
) -> None:
    """Run one pass, and report the input, each call of the named modules as it returns, and the output."""
    calls: Counter[str] = Counter()

    def hook(name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        calls[name] += 1
        arrive((name, calls[name]), first_tensor(output))

    arrive(INPUT, x)
    with ExitStack() as hooks:
        for name in filter(None, names):
            hooks.enter_context(root(model).get_submodule(name).register_forward_hook(partial(hook, name)))
        output = model(x)
    arrive(OUTPUT, first_tensor(as_tensor(output, "output") if isinstance(output, np.ndarray) else output))


def _record_calls(model: Model, x: Tensor) -> dict[Site, _Call]:
    """Run one pass, and record every call of a module in the order in which they return."""
    modules = _hookable_modules(model)
    calls: dict[Site, _Call] = {}
    origins: dict[Any, tuple[Site, Tensor]] = {}  # holds each tensor, so that its address is not reused
    started: list[nn.Module] = []

    def arrive(site: Site, value: Tensor | None) -> None:
        if value is None:
            return
        first, original = origins.setdefault(_identity(value) or site, (site, value))
        origin = first if original.shape[:1] == value.shape[:1] else site
        leaf = started[-1] is modules[site[0]] if site[0] else not started
        calls[site] = _Call(value.detach().clone(), origin, leaf)

    with ExitStack() as hooks:
        for part in modules.values():
            hooks.enter_context(part.register_forward_pre_hook(lambda module, _: started.append(module)))
        _hooked_pass(model, x, modules, arrive)
    return calls


def _identity(value: Tensor) -> tuple[int, int, int] | None:
    """Return a key that two tensors share only if they hold the same memory, unchanged in between."""
    if not value.is_contiguous() or value.is_inference():
        return None
    writes = write_count(value)
    return None if writes is None else (value.data_ptr(), value.numel(), writes)


def _all_layers(model: Model, sample: Tensor) -> list[Layer]:
    """Find every layer, by comparing a pass of two inputs with a pass of three."""
    rows = torch.arange(3) % len(sample)
    of_two, of_three = (_record_calls(model, sample[rows[:n]].contiguous()) for n in (2, 3))
    modules = _hookable_modules(model)
    call_counts = Counter(name for name, _ in of_three)
    layers: dict[Site, Layer] = {}
    for site, call in of_three.items():
        if site not in of_two or (site == OUTPUT and "output" in modules):
            continue
        named = _named_layer(model, modules, site, call, repeated=call_counts[site[0]] > 1)
        layer = _with_batch_axis(named, of_two[site].output, call.output)
        if layer is None:
            continue
        if layer.batch_first and call.origin in layers and layers[call.origin].batch_first:
            layer = replace(layer, origin=call.origin)
        layers[site] = layer
    return list(layers.values())


def _named_layer(
    model: Model, modules: Mapping[str, nn.Module], site: Site, call: _Call, *, repeated: bool
) -> Layer:
    """Describe a call as a layer whose shape is not known yet."""
    if site == INPUT:
        return Layer("input", "Input", (), call.leaf, site, site)
    if site == OUTPUT:
        # A function or a graph may run layers that no hook sees, so only a plain module can be one leaf.
        opaque = not isinstance(model, nn.Module) or isinstance(model, GRAPH_MODULES)
        return Layer("output", type(model).__name__, (), call.leaf and not opaque and not modules, site, site)
    module, number = site
    name = f"{module}#{number}" if repeated or module == "input" else module
    return Layer(name, type(modules[module]).__name__, (), call.leaf, site, site)


def _with_batch_axis(layer: Layer, of_two: Tensor, of_three: Tensor) -> Layer | None:
    """Fill in a layer's shape and batch axis from its outputs for two inputs and for those and a third.

    The batch axis is the one that grows. If it merges steps and inputs, the right order is the one in which
    the two shared inputs have the same activations in both passes. Without a batch axis the result is None.
    """
    sides = zip(of_two.shape, of_three.shape, strict=False)
    grown = [axis for axis, (before, after) in enumerate(sides) if before != after]
    if len(grown) != 1 or not of_three.numel() or 3 * of_two.numel() != 2 * of_three.numel():
        return None

    def mismatch(form: Layer) -> float:
        return float((form.arrange(of_two, 2) - form.arrange(of_three, 3)[:2]).abs().sum())

    best = min((replace(layer, axis=grown[0], interleaved=order) for order in (False, True)), key=mismatch)
    return replace(best, shape=tuple(best.arrange(of_three, 3).shape[1:]))
