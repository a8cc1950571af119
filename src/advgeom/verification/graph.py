"""A model as the verifier sees it: affine maps and ReLUs on flat vectors, and the rule that picks a class."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate

import torch
from torch import Tensor

from advgeom.runtime.hashing import digest
from advgeom.verification.linear_maps import LinearMap

# What may follow the logits. None of these changes their order, but rounding in them can cause a tie.
SQUASHES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": partial(torch.softmax, dim=1),
    "log_softmax": partial(torch.log_softmax, dim=1),
    "sigmoid": torch.sigmoid,
    "log": torch.log,
    "exp": torch.exp,
}
SQUASH_GAP = 256  # unit roundoffs: logits this far apart stay apart in a softmax, whose error is a few units
# Sigmoids of large logits round to the same number. Within this range, logits `SIGMOID_GAP` apart do not.
SIGMOID_RANGE = 8.0
SIGMOID_GAP = 0.01
WORK_PER_VALUE = 200  # passing a coefficient through a node costs as much as this many multiplications


@dataclass(frozen=True, eq=False)
class Affine:
    """A bias plus linear maps of earlier nodes. Node 0, which has no terms, is the input."""

    terms: tuple[tuple[int, LinearMap], ...]
    bias: Tensor

    @property
    def size(self) -> int:
        return self.bias.shape[0]


@dataclass(frozen=True, eq=False)
class Relu:
    """The positive part of an earlier node. Leaky ReLUs, clamps and max pooling are written with it."""

    source: int
    size: int


Node = Affine | Relu


@dataclass(frozen=True, eq=False)
class Graph:
    """A classifier's computation for one input.

    Attributes
    ----------
    nodes
        The steps, each after those that it reads.
    output
        The node that holds the logits.
    squashes
        The names in `SQUASHES` of what the model applies to its logits.
    threshold
        For a model with a single logit, the value above which it answers class 1.
    precision
        The least precise number type in which the model computes.
    """

    nodes: tuple[Node, ...]
    output: int
    squashes: tuple[str, ...]
    threshold: float
    precision: torch.dtype

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        assert isinstance(self.nodes[0], Affine)
        return self.nodes[0].bias.device

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every number in the graph. `read_graph` takes it before any map has cached a value."""
        return digest(self.nodes, self.output, self.squashes, self.threshold, self.precision)

    @cached_property
    def roundoff(self) -> float:
        """The largest relative error of one rounding in the model."""
        return torch.finfo(self.precision).eps / 2

    @cached_property
    def values(self) -> int:
        """The number of values in all the nodes."""
        return sum(node.size for node in self.nodes)

    @cached_property
    def widest(self) -> int:
        """The most values in one node."""
        return max(node.size for node in self.nodes)

    @cached_property
    def products(self) -> list[int]:
        """The multiplications of one pass from the input to each node."""
        fan_ins = (
            sum(linear.fan_in for _, linear in node.terms) if isinstance(node, Affine) else 0
            for node in self.nodes
        )
        return list(accumulate(node.size * fan_in for node, fan_in in zip(self.nodes, fan_ins, strict=True)))

    @cached_property
    def row_work(self) -> list[int]:
        """The cost of substituting one linear function from each node back to the input."""
        values = accumulate(node.size for node in self.nodes)
        return [count + WORK_PER_VALUE * size for count, size in zip(self.products, values, strict=True)]

    def scores(self, x: Tensor) -> Tensor:
        """Compute in float64 what the model returns for flat inputs."""
        values = [x]
        for node in self.nodes[1:]:
            if isinstance(node, Relu):
                values.append(values[node.source].relu())
            else:
                values.append(sum((linear.apply(values[source]) for source, linear in node.terms), node.bias))
        scores = values[self.output]
        for name in self.squashes:
            scores = SQUASHES[name](scores)
        return scores

    def margins(self, label: int) -> tuple[Tensor, Tensor]:
        """Return C and c such that the model answers `label` wherever all of C logits + c are positive.

        The inequalities are strict, so a proof never rests on how a tie is broken.
        """
        classes = self.nodes[self.output].size
        identity = torch.eye(classes, dtype=torch.float64, device=self.device)
        gap = SQUASH_GAP * self.roundoff if self.squashes else 0.0
        if classes == 1:
            sign = 1 if label == 1 else -1
            return sign * identity, identity.new_full((1,), -sign * self.threshold - gap)
        others = torch.cat([identity[:label], identity[label + 1 :]])
        leads = identity[label] - others
        if self.squashes != ("sigmoid",):
            return leads, leads.new_full((classes - 1,), -gap)
        offsets = [-SIGMOID_GAP] * (classes - 1) + [SIGMOID_RANGE] * classes
        return torch.cat([leads, -others, identity[label, None]]), leads.new_tensor(offsets)
