"""Listing, selecting and capturing the layers of any model. Call these on a borrowed model."""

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
from advgeom.core.validation import as_tensor
from advgeom.models.borrowing import Model
from advgeom.models.preprocessing import root

Site = tuple[str, int]  # a module's name and which of its calls is meant, counting from 1
INPUT: Site = ("", 0)
OUTPUT: Site = ("", 1)


@dataclass(frozen=True)
class Layer:
    """The model's input, or what one call of one module returns (of several values, the first tensor)."""

    name: str  # as in named_modules(), with "#1", "#2", ... for a module that is called more than once
    kind: str  # the module's class
    shape: tuple[int, ...]  # for one input
    leaf: bool  # the call ran no other module
    site: Site
    origin: Site  # the first layer to return these very values: a dropout or flatten only passes them on
    axis: int = 0  # where the module puts the batch
    interleaved: bool = False  # that axis merges (steps, batch) in this order

    def arrange(self, value: Tensor, n: int) -> Tensor:
        """The module's output for n inputs as (n, *shape)."""
        value = value.movedim(self.axis, 0)
        if len(value) == n:
            return value
        return (
            value.unflatten(0, (-1, n)).transpose(0, 1) if self.interleaved else value.unflatten(0, (n, -1))
        )


def list_layers(model: Model, sample: Tensor, names: str | Iterable[str] | None = None) -> list[Layer]:
    """Layers in execution order: "input" and every leaf, or else those in `names`.

    `names` may also hold blocks of layers, "output", patterns such as "layer3.?" or "*relu", and "leaves"
    for the default. A module's name stands for all its calls.
    Modules that never run, or whose output has no batch axis, are not layers.
    `sample` is a batch of one or more inputs as the model takes them.
    """
    layers = _find(model, sample)
    if names is None:
        leaves = [layer for layer in layers if layer.leaf]
        if len(leaves) == 1:
            raise AdvgeomError(
                f"No layers can be seen inside a {type(model).__name__}. Pass the nn.Module itself, not a "
                "function, TorchScript or a compiled copy (for an exported program, torch.export.unflatten "
                'it), or ask only for the layers "input" and "output".'
            )
        return leaves
    wanted = [names] if isinstance(names, str) else list(names)
    known = list(dict.fromkeys(name for layer in layers for name in (layer.name, layer.site[0]) if name))
    if not wanted:
        raise AdvgeomError(f"The list of layers is empty. Name some of {', '.join(known[:8])}, or pass None.")
    chosen = set()
    for name in wanted:
        if name == "leaves" and name not in known:
            chosen |= {layer.name for layer in layers if layer.leaf}
            continue
        if matches := [name] if name in known else [one for one in known if fnmatchcase(one, str(name))]:
            chosen.update(matches)
            continue
        idle = name in dict(root(model).named_modules())
        cause = "never runs, or returns no batch of numbers" if idle else "is not in the model"
        near = difflib.get_close_matches(str(name), known, n=4, cutoff=0.5) or known[:8]
        raise AdvgeomError(f"Layer {name!r} {cause}. Did you mean {', '.join(map(repr, near))}?")
    return [layer for layer in layers if layer.name in chosen or layer.site[0] in chosen]


def visit(model: Model, x: Tensor, layers: Sequence[Layer], receive: Callable[[Layer, Tensor], Any]) -> None:
    """Run the model only as far as the last of `layers`, handing each (n, *shape) activation to `receive`.

    The model may overwrite an activation once `receive` returns, and may overwrite `x`.
    """
    waiting = {layer.site: layer for layer in layers}

    def arrive(site: Site, value: Tensor | None) -> None:
        if value is None or (layer := waiting.pop(site, None)) is None:
            return
        if value.numel() != len(x) * torch.Size(layer.shape).numel():
            raise AdvgeomError(
                f"Layer {layer.name!r} has shape {tuple(value.shape)} for {len(x)} inputs, but had "
                f"{layer.shape} per input before. Choose layers whose size does not depend on the input."
            )
        receive(layer, layer.arrange(value, len(x)).reshape(len(x), *layer.shape))
        if not waiting:
            raise _Done

    with suppress(_Done):
        _run(model, x, {site[0] for site in waiting}, arrive)
    if waiting:
        raise AdvgeomError(
            f"Layer {next(iter(waiting.values())).name!r} runs for some inputs only. Leave it out."
        )


def capture(model: Model, x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
    """A copy of each layer's activations, (n, *shape), differentiable in `x` if autograd is on."""
    copies: dict[Layer, Tensor] = {}
    visit(model, x.clone(), layers, lambda layer, value: copies.update({layer: value.clone()}))
    return [copies[layer] for layer in layers]


class _Done(BaseException):
    """Ends a pass early. A model's own `except Exception` lets it through."""


def _modules(model: Model) -> dict[str, nn.Module]:
    """The submodules that can be hooked, less those that only compute another's weights."""
    modules = dict(root(model).named_modules())
    hidden = {m for part in modules.values() if isinstance(part, ParametrizationList) for m in part.modules()}
    return {
        name: part
        for name, part in modules.items()
        if name and part not in hidden and not isinstance(part, torch.jit.ScriptModule)
    }


def _first_tensor(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output if output.is_floating_point() and not output.is_nested else None
    parts = (
        output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else ()
    )
    return next((found for part in parts if (found := _first_tensor(part)) is not None), None)


def _run(
    model: Model, x: Tensor, names: Iterable[str], arrive: Callable[[Site, Tensor | None], None]
) -> None:
    """One pass, reporting the input, each call of the named modules as it returns, and the output."""
    calls: Counter[str] = Counter()

    def hook(name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        calls[name] += 1
        arrive((name, calls[name]), _first_tensor(output))

    arrive(INPUT, x)
    with ExitStack() as hooks:
        for name in filter(None, names):
            hooks.enter_context(root(model).get_submodule(name).register_forward_hook(partial(hook, name)))
        output = model(x)
    arrive(OUTPUT, _first_tensor(as_tensor(output, "output") if isinstance(output, np.ndarray) else output))


def _probe(model: Model, x: Tensor) -> dict[Site, tuple[Tensor, Site, bool]]:
    """Each call's output, the call that first returned those values, and whether it ran no other module."""
    modules = _modules(model)
    seen: dict[Site, tuple[Tensor, Site, bool]] = {}
    origins: dict[Any, tuple[Site, Tensor]] = {}  # holds each tensor, so that its address is not reused
    started: list[nn.Module] = []

    def arrive(site: Site, value: Tensor | None) -> None:
        if value is not None:
            comparable = value.is_contiguous() and not value.is_inference()
            key = (value.data_ptr(), value.numel(), value._version) if comparable else site
            first, original = origins.setdefault(key, (site, value))
            origin = first if original.shape[:1] == value.shape[:1] else site
            leaf = started[-1] is modules[site[0]] if site[0] else not started
            seen[site] = value.detach().clone(), origin, leaf

    with ExitStack() as hooks:
        for part in modules.values():
            hooks.enter_context(part.register_forward_pre_hook(lambda module, _: started.append(module)))
        _run(model, x, modules, arrive)
    return seen


def _find(model: Model, sample: Tensor) -> list[Layer]:
    """Every layer. The batch axis is the one that grows between a pass of two inputs and a pass of three."""
    rows = torch.arange(3) % len(sample)
    two, three = (_probe(model, sample[rows[:n]].contiguous()) for n in (2, 3))
    modules = _modules(model)
    calls = Counter(name for name, _ in three)
    plain = isinstance(model, nn.Module) and not isinstance(
        model, torch.jit.ScriptModule | torch.fx.GraphModule
    )
    layers: dict[Site, Layer] = {}
    for site, (large, origin, leaf) in three.items():
        small = two[site][0] if site in two else large
        grown = [axis for axis, (a, b) in enumerate(zip(small.shape, large.shape, strict=False)) if a != b]
        if len(grown) != 1 or not large.numel() or 3 * small.numel() != 2 * large.numel():
            continue
        module, call = site
        if module:
            name = f"{module}#{call}" if calls[module] > 1 or module == "input" else module
            kind = type(modules[module]).__name__
        elif site == INPUT:
            name, kind = "input", "Input"
        elif "output" in modules:
            continue
        else:
            name, kind, leaf = "output", type(model).__name__, leaf and plain and not modules
        forms = [Layer(name, kind, (), leaf, site, site, grown[0], merged) for merged in (False, True)]
        layer = min(forms, key=lambda f: float((f.arrange(small, 2) - f.arrange(large, 3)[:2]).abs().sum()))
        shared = origin in layers and (layers[origin].axis, layers[origin].interleaved) == (0, False)
        origin = origin if shared and (layer.axis, layer.interleaved) == (0, False) else site
        layers[site] = replace(layer, shape=tuple(layer.arrange(large, 3).shape[1:]), origin=origin)
    return list(layers.values())
