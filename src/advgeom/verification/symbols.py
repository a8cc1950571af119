"""Tensors without values, and the recording of the graph that a model builds from them.

The model runs as it is, hooks included, on a `Symbol`. Torch reports each function that is called on a
symbol, and a rule adds it to the graph. A symbol's own storage is on the meta device and holds no numbers,
so code that torch does not report, such as a C extension, cannot read the input unnoticed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from advgeom.core.private_api import write_count
from advgeom.verification.errors import UnsupportedModelError
from advgeom.verification.graph import Affine, Node, Relu
from advgeom.verification.linear_maps import Gather, LinearMap, Scale

LARGEST_CONSTANT = 1e30  # beyond this, a constant or its reciprocal may not survive the cast to float32
MOST_VALUES = 1 << 20  # in all the nodes together. Bounds on a larger model would be slow and useless.


@dataclass
class Memory:
    """What tensors share if one may be a view of another: the number of writes to any of them."""

    writes: int = 0


class Symbol(Tensor):
    """A batch whose rows are each one node of a graph.

    Attributes
    ----------
    recording, node
        The graph that is being recorded, and the node's place in it.
    sample
        The real tensor that the model would have here, which gives shapes and types. A symbol that the model
        has stored acts as this tensor once the recording has ended.
    squashes
        The final softmax or sigmoid that has been applied to the node.
    memory, writes
        The memory behind it, and the writes to that memory that `node` takes into account.
    """

    recording: "Recording"
    node: int
    sample: Tensor
    squashes: tuple[str, ...]
    memory: Memory
    writes: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for symbol in symbols_in([args, kwargs]):
            symbol.recording.was_reused |= not symbol.recording.is_open
        for symbol in symbols_in([args, kwargs]):
            if symbol.recording.is_open:
                return symbol.recording.on_call(symbol.recording, func, args, kwargs)
        return func(*samples(args), **samples(kwargs))


def leaves(value: Any) -> Iterator[Any]:
    """Yield what nested lists, tuples and dicts hold."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def symbols_in(value: Any) -> Iterator[Symbol]:
    """Yield the symbols in nested lists, tuples and dicts."""
    return (leaf for leaf in leaves(value) if isinstance(leaf, Symbol))


def samples(value: Any, copy: bool = False) -> Any:
    """Replace each symbol in nested lists, tuples and dicts by its sample, or by a copy of that."""
    if isinstance(value, Symbol):
        return value.sample.clone() if copy else value.sample
    if isinstance(value, dict):
        return {key: samples(item, copy) for key, item in value.items()}
    return type(value)(samples(item, copy) for item in value) if type(value) in (list, tuple) else value


class Recording:
    """A graph under construction, with the building blocks that the rules use.

    Parameters
    ----------
    sample
        A batch as the model takes it.
    on_call
        Handles a torch function that was called on a symbol, and returns its result.
    """

    def __init__(self, sample: Tensor, on_call: Callable[["Recording", Any, Any, Any], Any]) -> None:
        self.on_call = on_call
        self.rows = len(sample)
        self.device = torch.device("cpu") if sample.device.type == "mps" else sample.device  # for float64
        self.precision = torch.float64
        self.nodes: list[Node] = []
        self.values = 0
        self.is_open = True
        self.was_reused = False  # whether the model has read one of these symbols in a later pass
        self.refusal: UnsupportedModelError | None = None  # remembered in case the model catches it
        self._storages: list[Tensor] = []  # the tensors without values that lie behind the symbols
        self.input = self.symbol(self.affine([], self.constant(0).expand(sample[0].numel())), sample)

    @property
    def has_unreported_writes(self) -> bool:
        """Whether code that torch does not report has changed a symbol in place, as no rule does."""
        return any(write_count(storage) for storage in self._storages)

    def refuse(self, reason: str) -> NoReturn:
        """Stop the recording, and say why."""
        self.refusal = self.refusal or UnsupportedModelError(reason)
        raise self.refusal

    def symbol(self, node: int, sample: Tensor, memory: Memory | None = None) -> Symbol:
        """Return the tensor that stands for a node."""
        if sample.dtype not in (torch.float32, torch.float64):
            self.refuse(f"it computes in {sample.dtype}, and proofs need float32 or float64")
        if sample.numel() != self.rows * self.nodes[node].size or not sample.numel():
            self.refuse("it mixes the inputs of a batch")
        if sample.dtype == torch.float32:
            self.precision = torch.float32
        with torch.inference_mode(False):  # in which writes would not be counted
            self._storages.append(torch.empty(sample.shape, dtype=sample.dtype, device="meta"))
            symbol = self._storages[-1].as_subclass(Symbol)
        symbol.recording = self
        symbol.node = node
        symbol.sample = sample
        symbol.squashes = ()
        symbol.memory = memory or Memory()
        symbol.writes = symbol.memory.writes
        return symbol

    def constant(self, value: Any) -> Tensor:
        """Copy a number or a tensor that does not depend on the input into float64."""
        if isinstance(value, Symbol):
            self.refuse("it multiplies or divides by values that depend on the input")
        if isinstance(value, Tensor) and (value.is_meta or type(value) not in (Tensor, torch.nn.Parameter)):
            self.refuse("it uses a tensor subclass, or code that torch does not report, such as TorchScript")
        value = value.detach().to(self.device) if isinstance(value, Tensor) else value
        copy = torch.as_tensor(value, dtype=torch.float64, device=self.device).clone()
        if not (copy.abs() <= LARGEST_CONSTANT).all():
            self.refuse(f"it has a weight or constant that is NaN or beyond {LARGEST_CONSTANT:g}")
        return copy

    def per_row(self, values: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Broadcast values to the shape of a batch, and return the flat row that all its inputs share."""
        rows = values.expand(shape).reshape(self.rows, -1)
        if not (rows == rows[0]).all():
            self.refuse("it mixes the inputs of a batch, or treats them differently")
        return rows[0].clone()

    def positions(self, symbol: Symbol) -> Tensor:
        """Number the values of a batch from 1, so that a rearrangement shows where each one goes."""
        numbers = torch.arange(1, symbol.sample.numel() + 1, dtype=torch.float64, device=self.device)
        return numbers.view(symbol.sample.shape)

    def picking(self, symbol: Symbol, moved: Tensor) -> tuple[int, LinearMap]:
        """Return the term that moves a symbol's values as its `positions` were moved. Zeros take no value."""
        size = self.nodes[symbol.node].size
        rows = moved.reshape(self.rows, -1).long()
        starts = size * torch.arange(self.rows, device=self.device)[:, None]
        taken = self.per_row(rows > 0, rows.shape)
        index = self.per_row((rows - 1 - starts) * taken, rows.shape)
        if index.max() >= size:
            self.refuse("it mixes the inputs of a batch")
        if len(index) == size and torch.equal(index, torch.arange(size, device=self.device)):
            return symbol.node, Scale(taken.double())
        return symbol.node, Gather(taken.double()[:, None], index[:, None], size)

    def affine(self, terms: list[tuple[int, LinearMap]], bias: Tensor) -> int:
        """Add the sum of some terms and a bias, and return its node."""
        return self._add(Affine(tuple(terms), bias))

    def combine(self, weights: list[tuple[int, Tensor | float]], bias: Tensor | float = 0.0) -> int:
        """Add a weighted sum of nodes of one size, value by value."""
        size = self.nodes[weights[0][0]].size
        terms: list[tuple[int, LinearMap]] = [
            (node, Scale(self.constant(weight).expand(size))) for node, weight in weights
        ]
        return self.affine(terms, self.constant(bias).expand(size))

    def relu(self, source: int) -> int:
        """Add the positive part of a node."""
        return self._add(Relu(source, self.nodes[source].size))

    def _add(self, node: Node) -> int:
        self.values += node.size
        if self.values > MOST_VALUES:
            self.refuse(f"it is too large: it computes over {MOST_VALUES:,} values for one input")
        self.nodes.append(node)
        return len(self.nodes) - 1
