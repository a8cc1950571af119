"""Which layers of a deep model are worth tracing."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from advgeom.models.borrowing import Model
from advgeom.models.layers import Layer, list_layers
from advgeom.models.preprocessing import root

MOST = 32


def default_layers(model: Model, sample: Tensor) -> list[Layer]:
    """Every leaf, if there are at most 32. Otherwise the input, the blocks and what lies between them.

    Inside a residual block, a leaf shows one branch and not the representation. So a module is opened only
    if it holds most of the model, or is a stack: it ends with one of several like blocks. Of a weighted
    layer and the normalisation and activation after it, the last stands for all.
    """
    leaves = list_layers(model, sample)
    if len(leaves) <= MOST:
        return leaves
    every, modules = list_layers(model, sample, "*"), dict(root(model).named_modules())
    calls = {layer.site[0]: layer for layer in every if layer.site[0]}

    def parts(name: str) -> Iterator[str]:
        """The nearest modules inside that run: a ModuleList never does."""
        for child, _ in modules[name].named_children():
            if (path := f"{name}.{child}" if name else child) in modules:
                yield from [path] if path in calls else parts(path)

    def is_stack(name: str) -> bool:
        inner = [calls[part] for part in parts(name) if not calls[part].leaf]
        kinds = Counter(layer.kind for layer in inner)
        ends = inner[-1:] if type(modules[name]) is nn.Sequential else []
        ends += [layer for layer in inner if layer.origin == calls[name].origin]
        return any(kinds[layer.kind] > 1 for layer in ends)

    def opened(name: str) -> Iterator[str]:
        for part in parts(name):
            plain = type(modules[part]) is nn.Sequential
            alike = [part] if plain else [other for other in calls if calls[other].kind == calls[part].kind]
            inside = sum(leaf.site[0].startswith(f"{part}.") for leaf in leaves)
            yield from opened(part) if 2 * inside > len(leaves) or all(map(is_stack, alike)) else [part]

    def finishes(layer: Layer, before: Layer) -> bool:
        weighted = any(weight.ndim > 1 for weight in modules[layer.site[0]].parameters())
        return before.leaf and before is not leaves[0] and layer.shape == before.shape and not weighted

    outer, kept = set(opened("")), leaves[:1]
    for layer in every:
        if layer.site[0] in outer and layer.origin != kept[-1].origin:
            kept = [*kept[: -1 if finishes(layer, kept[-1]) else None], layer]
    return [kept[i] for i in torch.linspace(0, len(kept) - 1, min(MOST, len(kept))).round().long()]
