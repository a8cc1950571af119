"""Choosing which layers of a deep model to trace by default.

Inside a residual block a leaf shows only one branch, and not the representation that the next block gets.
So a deep model is shown by the outputs of its blocks. Blocks are recognised from the tree of modules alone,
which works for the usual convolutional networks and transformers without a list of architectures.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from advgeom.models.borrowing import Model
from advgeom.models.layers import Layer, list_layers
from advgeom.models.preprocessing import root

MAX_LAYERS = 32  # more make the trace slow and its figures hard to read


def default_layers(model: Model, sample: Tensor) -> list[Layer]:
    """Choose at most `MAX_LAYERS` layers that show a model from its input to its output.

    Parameters
    ----------
    model
        A borrowed model.
    sample
        A batch of one or more inputs, on the device and in the type that the model takes.

    Returns
    -------
    list of Layer
        The input and every leaf module, if those are few enough. Otherwise the input, the blocks and the
        layers between them, thinned out evenly if they are still too many.

    Raises
    ------
    AdvgeomError
        If no modules can be seen inside the model.
    """
    leaves = list_layers(model, sample)
    if len(leaves) <= MAX_LAYERS:
        return leaves
    layers = list_layers(model, sample, "*")
    tree = _ModuleTree(root(model), layers, leaves)
    blocks = set(tree.blocks_in(""))
    chosen = leaves[:1]
    for layer in layers:
        if layer.site[0] not in blocks or layer.origin == chosen[-1].origin:
            continue
        if len(chosen) > 1 and tree.completes(layer, chosen[-1]):
            chosen.pop()
        chosen.append(layer)
    positions = torch.linspace(0, len(chosen) - 1, min(MAX_LAYERS, len(chosen))).round().long()
    return [chosen[position] for position in positions]


class _ModuleTree:
    """The modules of a model by name, with the last call of each that runs."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer], leaves: Sequence[Layer]) -> None:
        self.modules = dict(model.named_modules())
        self.calls = {layer.site[0]: layer for layer in layers if layer.site[0]}
        self.leaves = leaves

    def blocks_in(self, name: str) -> Iterator[str]:
        """Yield the largest modules inside `name` that are one step of the model, not a series."""
        for child in self.running_children(name):
            if self.holds_most_leaves(child) or all(map(self.is_stack, self.modules_like(child))):
                yield from self.blocks_in(child)
            else:
                yield child

    def running_children(self, name: str) -> Iterator[str]:
        """Yield the nearest modules inside `name` that run. A container such as a ModuleList never does."""
        for child, _ in self.modules[name].named_children():
            path = f"{name}.{child}" if name else child
            if path in self.calls:
                yield path
            elif path in self.modules:
                yield from self.running_children(path)

    def holds_most_leaves(self, name: str) -> bool:
        """Say whether a module is the body of the model, as a backbone or an encoder is."""
        inside = sum(leaf.site[0].startswith(f"{name}.") for leaf in self.leaves)
        return 2 * inside > len(self.leaves)

    def modules_like(self, name: str) -> list[str]:
        """List the modules that must be treated as this one is: those of its class, unless it is generic."""
        if type(self.modules[name]) is nn.Sequential:
            return [name]
        return [other for other, call in self.calls.items() if call.kind == self.calls[name].kind]

    def is_stack(self, name: str) -> bool:
        """Say whether a module ends with one of several like blocks, as a stage of a ResNet does."""
        children = (self.calls[child] for child in self.running_children(name))
        blocks = [call for call in children if not call.leaf]
        kinds = Counter(block.kind for block in blocks)
        last = blocks[-1:] if type(self.modules[name]) is nn.Sequential else []
        last += [block for block in blocks if block.origin == self.calls[name].origin]
        return any(kinds[block.kind] > 1 for block in last)

    def completes(self, layer: Layer, previous: Layer) -> bool:
        """Say whether a layer is only the normalisation or activation of the leaf before, and replaces it."""
        has_matrix = any(weight.ndim > 1 for weight in self.modules[layer.site[0]].parameters())
        return previous.leaf and layer.shape == previous.shape and not has_matrix
