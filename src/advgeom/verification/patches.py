"""The receptive fields of a chain of convolutions, within which its neurons' bounds are substituted.

A neuron of an early convolutional layer reads a small window of each layer below it. Keeping coefficients for
that window alone, and not for the whole layer, saves most of the work.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import conv_transpose2d

from advgeom.verification.graph import Graph, Relu
from advgeom.verification.linear_maps import Convolution, Scale

MOST_ENTRIES = 1 << 21  # of the matrix that takes one window to the next; larger windows gain little


@dataclass(frozen=True, eq=False)
class Window:
    """The part of one node that a neuron reads, for each position of that neuron.

    Attributes
    ----------
    node
        The node's index.
    columns, inside
        The flat places in the node, and whether each is real and not padding, as (positions, window).
    matrix
        For a convolution, turns coefficients on this window into coefficients on the next one.
    """

    node: int
    columns: Tensor
    inside: Tensor
    matrix: Tensor | None

    def read(self, values: Tensor, positions: Tensor) -> Tensor:
        """Return the window of a node's values for the neurons at some positions."""
        return values[self.columns].index_select(0, positions)


_found: WeakKeyDictionary[Graph, dict[int, list[Window] | None]] = WeakKeyDictionary()


def receptive_fields(graph: Graph, index: int) -> list[Window] | None:
    """List the windows from a node down to the input, or return None if it is no convolutional chain."""
    found = _found.setdefault(graph, {})
    if index not in found:
        found[index] = _windows(graph, index)
    return found[index]


def _windows(graph: Graph, index: int) -> list[Window] | None:
    chain = _chain(graph, index)
    layers = [layer for _, layer in chain or () if layer is not None]
    if chain is None or not layers:
        return None
    shape = layers[0].output_shape
    size: tuple[int, ...] = (shape[0], 1, 1)
    corners = torch.cartesian_prod(*(torch.arange(side, device=graph.device) for side in shape[1:]))
    windows = []
    for node, layer in chain:
        columns, inside = _places(shape, size, corners)
        if layer is None:
            windows.append(Window(node, columns, inside, None))
            continue
        width = columns.shape[1]
        reach = torch.tensor(layer.dilation) * (torch.tensor(layer.weight.shape[2:]) - 1) + 1
        sides = (torch.tensor(size[1:]) - 1) * torch.tensor(layer.stride) + reach
        below = layer.input_shape[0] * int(sides.prod())
        if layer.output_shape != shape or max(width, len(corners)) * max(width, below) > MOST_ENTRIES:
            return None
        units = torch.eye(width, dtype=torch.float64, device=graph.device).view(width, *size)
        spread = conv_transpose2d(units, layer.weight, None, layer.stride, 0, 0, layer.groups, layer.dilation)
        windows.append(Window(node, columns, inside, spread.flatten(1)))
        corners = corners * corners.new_tensor(layer.stride) - corners.new_tensor(layer.padding)
        shape = layer.input_shape
        size = tuple(spread.shape[1:])
    return windows


def _chain(graph: Graph, index: int) -> list[tuple[int, Convolution | None]] | None:
    """List the nodes down to the input with their convolutions, if the others all act value by value."""
    chain: list[tuple[int, Convolution | None]] = []
    while index:
        node = graph.nodes[index]
        if isinstance(node, Relu):
            chain.append((index, None))
            index = node.source
            continue
        source, linear = node.terms[0]
        if len(node.terms) > 1 or not isinstance(linear, Scale | Convolution):
            return None
        chain.append((index, linear if isinstance(linear, Convolution) else None))
        index = source
    return [*chain, (0, None)]


def _places(shape: tuple[int, ...], size: tuple[int, ...], corners: Tensor) -> tuple[Tensor, Tensor]:
    """Return the flat places of a window with each top left corner, and mark those inside the image."""
    channels, down, across = (torch.arange(side, device=corners.device) for side in size)
    rows = (corners[:, :1] + down)[:, None, :, None]
    columns = (corners[:, 1:] + across)[:, None, None, :]
    places = (channels[:, None, None] * shape[1] + rows) * shape[2] + columns
    inside = ((rows >= 0) & (rows < shape[1]) & (columns >= 0) & (columns < shape[2])).expand_as(places)
    return (places * inside).flatten(1), inside.flatten(1).double()
