"""Running the modules of a converted graph, grouped into blocks."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn

from advgeom.loading.onnx.operations import COUNTING


class Step(NamedTuple):
    """How a module is wired into its graph.

    Attributes
    ----------
    operation
        Its operation in ONNX.
    reads, writes
        The names of the values that it takes and returns.
    frees
        Those that nothing reads after it.
    ends_block
        Whether all that the graph passes on from here goes through this module's result.
    """

    operation: str
    reads: list[str]
    writes: list[str]
    frees: list[str]
    ends_block: bool


Wired = tuple[nn.Module, Step]


def call(module: nn.Module, values: Sequence[Tensor], n: int = 1) -> Sequence[Tensor]:
    """Run a node's module on the values of `n` inputs, and list its results."""
    result = module(*values, n=n) if isinstance(module, COUNTING) else module(*values)
    return [result] if isinstance(result, Tensor) else result


class Block(nn.Module):
    """Modules that run in order on a graph's named values.

    A trace shows a deep model by its blocks, since a value inside a residual branch is not the representation
    that the next part of the model gets.
    """

    def __init__(self) -> None:
        super().__init__()
        self.wiring: dict[str, Step | None] = {}  # by the name of each child; None for a block

    def add(self, name: str, module: nn.Module, step: Step | None) -> None:
        """Append a module or a block."""
        self.add_module(name, module)
        self.wiring[name] = step

    def add_graph(self, steps: Sequence[Wired]) -> None:
        """Append all modules of a graph, with names such as "conv1" and "block2.relu3"."""
        counts: Counter[str] = Counter()

        def name(kind: str) -> str:
            counts[kind] += 1
            return f"{kind.lower()}{counts[kind]}"

        for group in _groups(steps):
            holder = self if len(group) == 1 else Block()
            for module, step in group:
                holder.add(name(step.operation), module, step)
            if holder is not self:
                self.add(name("block"), holder, None)

    def run(self, values: dict[str, Tensor], n: int) -> Tensor | None:
        """Add what the modules compute for `n` inputs to `values`, and return the last result."""
        last = None
        for step, module in zip(self.wiring.values(), self.children(), strict=True):
            if step is None:
                last = module(values, n)
                continue
            results = call(module, [values[name] for name in step.reads], n)
            for name in step.frees:
                del values[name]
            values.update(zip(step.writes, results, strict=True))
            last = results[0]
        return last

    forward = run


def _groups(steps: Sequence[Wired]) -> list[list[Wired]]:
    """Cut a graph wherever one value carries everything, and join the pieces that make a usual block."""
    ends = [end for end, (_, step) in enumerate(steps, 1) if step.ends_block or end == len(steps)]
    groups: list[list[Wired]] = []
    for start, end in pairwise([0, *ends]):
        if groups and _completes(steps[start:end], groups[-1]):
            groups[-1] += steps[start:end]
        else:
            groups.append(list(steps[start:end]))
    return groups


def _completes(piece: Sequence[Wired], block: Sequence[Wired]) -> bool:
    """Say whether a piece is the ReLU after a residual block, or the perceptron after an attention."""
    own, before = ([step.operation for _, step in part] for part in (piece, block))
    if len(before) == 1 or sum(step.ends_block for _, step in block) > 1:
        return False
    return own == ["Relu"] or (len(own) > 1 and _attends(before) and not _attends(own))


def _attends(operations: Sequence[str]) -> bool:
    return "Softmax" in operations or "Attention" in operations
