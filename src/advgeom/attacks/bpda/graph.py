"""The autograd graph of one pass: adding bridges to it, and finding those that reach the output."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge


class _StraightThrough(torch.autograd.Function):
    """Gives `value` the gradient of `guide`. Unlike `guide + (value - guide).detach()`, it is exact."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, guide: Tensor) -> Tensor:
        ctx.mark_dirty(value)
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


class Notes:
    """A mapping from tensors, by identity, that does not keep them alive."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[weakref.ref[Tensor], Any]] = {}

    def __contains__(self, tensor: Any) -> bool:
        entry = self.entries.get(id(tensor))
        return entry is not None and entry[0]() is tensor

    def __getitem__(self, tensor: Tensor) -> Any:
        return self.entries[id(tensor)][1]

    def __setitem__(self, tensor: Tensor, note: Any) -> None:
        self.entries[id(tensor)] = weakref.ref(tensor), note

    def discard(self, tensor: Tensor) -> None:
        """Forget a tensor."""
        self.entries.pop(id(tensor), None)

    def alive(self) -> list[Tensor]:
        """List the tensors that still exist."""
        tensors = [reference() for reference, _ in self.entries.values()]
        return [tensor for tensor in tensors if tensor is not None]


class Graph:
    """Knows which tensors depend on the input, and which nodes bridge a cut."""

    def __init__(self, x: Tensor) -> None:
        self.reaches_input: dict[Node, bool] = {get_gradient_edge(x).node: True}
        self.cuts: dict[Node, set[str]] = defaultdict(set)

    def bridge(self, value: Tensor, guide: Tensor, cut: str | None) -> Tensor:
        """Give `value`, which has no graph, the gradient of `guide`, and return it."""
        _StraightThrough.apply(value, guide.to(value).expand_as(value))
        if cut is not None:
            self.name(value, cut)
        return value

    def name(self, tensor: Tensor, cut: str) -> None:
        """Record that the step which made `tensor` bridges a cut."""
        if tensor.grad_fn is not None:
            self.cuts[tensor.grad_fn].add(cut)

    def depends_on_input(self, tensor: Tensor) -> bool:
        """Say whether a gradient can flow from `tensor` to the input. Each node is examined once."""
        if not tensor.requires_grad:
            return False
        root = tensor.grad_fn or get_gradient_edge(tensor).node
        known = self.reaches_input
        stack = [root]
        while root not in known:
            parents = _parents(stack[-1])
            unknown = [parent for parent in parents if parent not in known]
            if unknown:
                stack += unknown
            else:
                known[stack.pop()] = any(known[parent] for parent in parents)
        return known[root]

    def cuts_before(self, outputs: Iterable[Tensor]) -> frozenset[str]:
        """Name the bridged cuts that the gradients of `outputs` pass."""
        stack = [output.grad_fn for output in outputs if output.grad_fn is not None and self.cuts]
        visited = set(stack)
        while stack:
            fresh = set(_parents(stack.pop())) - visited
            visited |= fresh
            stack += fresh
        return frozenset(cut for node in visited & self.cuts.keys() for cut in self.cuts[node])


class SavedValues:
    """Copies what autograd has saved just before the model overwrites it.

    Code that was never meant to be differentiated writes in place freely, which autograd would refuse.
    """

    def __init__(self) -> None:
        self.by_storage: dict[int, list[list[Tensor]]] = defaultdict(list)

    def recording(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Return a context in which the saved tensors are watched."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, lambda box: box[0])

    def protect(self, tensor: Tensor) -> None:
        """Copy every saved tensor that shares memory with `tensor`."""
        for box in self.by_storage.pop(_address(tensor), ()):
            box[0] = box[0].clone()

    def _pack(self, tensor: Tensor) -> list[Tensor]:
        box = [tensor.detach()]
        self.by_storage[_address(tensor)].append(box)
        return box


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # a sparse tensor, or one within `vmap`, has no storage
        return id(tensor)


def _parents(node: Node) -> list[Node]:
    return [parent for parent, _ in node.next_functions if parent is not None]
