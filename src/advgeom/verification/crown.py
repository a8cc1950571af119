"""Linear bound propagation (CROWN; Zhang et al. 2018), with an allowance for rounding.

Each affine node is taken to be its exact value plus an unknown error of at most its `noise`. The bounds
hold for every choice of those errors, and so for the model as floating-point hardware computes it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.verification.graph import Affine, Graph, Relu
from advgeom.verification.linear_maps import Convolution, Dense, Scale
from advgeom.verification.patches import Window, receptive_fields
from advgeom.verification.region import Region, proven_radius

# The roundings that a product may go through before it is summed. Batch norm has the most: the cast of
# epsilon, a sum, a square root, a reciprocal and two products.
ROUNDINGS_PER_PRODUCT = 8
LARGEST_VALUE = 1e18  # nothing is proven where a value could be larger, so overflow is out of the question
OWN_ROUNDOFF = 16 * 2.0**-53  # of the verifier's float64, for each value of the graph; see `_own_error`
BLOCK_VALUES = 1 << 19  # coefficients in one block of rows: few enough to stay in the cache
WORK_PER_NODE = 1.1e7  # the cost of calling torch for a node, in multiplications
LEAST_ROWS = 16  # in a block, however wide the graph is

AtRelu = Callable[[int, Tensor], tuple[Tensor, Tensor | float]]


class OutOfRangeError(ArithmeticError):
    """The model's values within a region could be large enough to overflow."""


class LinearForm(NamedTuple):
    """Rows of slopes · perturbation + offset, each of which rounding may move by up to `noise`."""

    slopes: Tensor
    offset: Tensor
    noise: Tensor


@dataclass
class Range:
    """What is known about a node's values within the region.

    Attributes
    ----------
    lower, upper
        Bounds on each value.
    gross
        The value if no term ever cancelled another, which scales the verifier's own rounding.
    noise
        For an affine node, how far rounding can move each value from the exact function of its sources.
    """

    lower: Tensor
    upper: Tensor
    gross: Tensor
    noise: Tensor


class Crown:
    """Bounds on every node of a graph around one input, and on the margins of its label.

    Intervals come first. Only the ReLUs that they leave unstable get bounds by back-substitution.
    `outer` holds the bounds for a larger region around the same input, which leave fewer ReLUs unstable.
    Once `most_work` is spent, the remaining ReLUs keep their intervals.

    Attributes
    ----------
    ranges
        One for each node.
    margins
        A lower bound on each margin. The label holds throughout the region if all are positive.
    rates
        How fast each of those bounds rises, at least, as the radius shrinks.
    radii
        For each margin, the radius up to which these bounds prove it.
    work
        The multiplications that this took.
    """

    @torch.inference_mode()  # which makes the many small operations quicker
    def __init__(
        self,
        graph: Graph,
        x: Tensor,
        label: int,
        region: Region,
        outer: "Crown | None" = None,
        most_work: float = math.inf,
    ) -> None:
        self.graph = graph
        self.x = x
        self.label = label
        self.region = region
        self.work = 0
        self.most_work = most_work
        self.ranges: list[Range] = []
        self._lines: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        for index, node in enumerate(graph.nodes):
            self.ranges.append(self._relu(index, node) if isinstance(node, Relu) else self._affine(node))
            if outer is not None:
                self.ranges[index].lower.clamp_min_(outer.ranges[index].lower)
                self.ranges[index].upper.clamp_max_(outer.ranges[index].upper)
        matrix, offsets = graph.margins(label)
        parts = []
        for block in matrix.split(self.block_rows):
            form = self.substitute(graph.output, block, self._relax)
            bound, rate = region.bound_and_rate(form.slopes)
            parts.append(torch.stack([bound + form.offset - form.noise, rate]))
        bounds, rates = torch.cat(parts, 1)
        logits = self.ranges[graph.output]
        by_intervals = matrix.clamp_min(0) @ logits.lower + matrix.clamp_max(0) @ logits.upper + offsets
        self.rates = rates
        self.margins = torch.fmax(bounds + offsets, by_intervals)
        self.radii = proven_radius(region.radius, bounds + offsets, rates)
        self.radii.masked_fill_(by_intervals > 0, region.radius)

    @property
    def block_rows(self) -> int:
        """How many linear functions are substituted at once."""
        return max(LEAST_ROWS, BLOCK_VALUES // self.graph.widest)

    def unstable(self, index: int) -> Tensor:
        """List the values of a node that may have either sign."""
        values = self.ranges[index]
        return ((values.lower < 0) & (values.upper > 0)).nonzero()[:, 0]

    def substitute(self, start: int, coefficients: Tensor, at_relu: AtRelu) -> LinearForm:
        """Rewrite linear functions of a node as functions of the perturbation, one node at a time.

        `at_relu` takes a ReLU's index and the coefficients of its outputs. It returns those of its inputs,
        and what to add to the offset.
        """
        self.work += len(coefficients) * self.graph.row_work[start]
        offset = coefficients.new_zeros(len(coefficients))
        return self._substitute({start: coefficients}, offset, torch.zeros_like(offset), at_relu)

    def substitute_values(
        self, index: int, values: Tensor, at_relu: AtRelu, negated: bool = False
    ) -> LinearForm:
        """Do the same for single values of a node, and with `negated` then for their negatives too."""
        node = self.graph.nodes[index]
        signs = self.x.new_tensor([[1], [-1]] if negated else [[1]])
        if isinstance(node, Relu) or not node.terms:
            picks = self.x.new_zeros(len(values), node.size).scatter_(1, values[:, None], 1)
            return self.substitute(index, (signs[:, None] * picks).flatten(0, 1), at_relu)
        self.work += len(signs) * len(values) * self.graph.row_work[index]
        pending: dict[int, Tensor] = {}
        for source, linear in node.terms:
            _add_to(pending, source, (signs[:, None] * linear.rows(values, node.size)).flatten(0, 1))
        noise = self.ranges[index].noise[values].repeat(len(signs))
        return self._substitute(pending, (signs * node.bias[values]).flatten(), noise, at_relu)

    def _substitute(
        self, pending: dict[int, Tensor], offset: Tensor, noise: Tensor, at_relu: AtRelu
    ) -> LinearForm:
        """Substitute the latest node that still has coefficients, until only the input has."""
        while index := max(pending):
            node, current = self.graph.nodes[index], pending.pop(index)
            if isinstance(node, Relu):
                earlier, intercept = at_relu(index, current)
                offset += intercept
                steps = [(node.source, earlier)]
            else:
                offset.addmv_(current, node.bias)
                noise.addmv_(current.abs(), self.ranges[index].noise)
                steps = [(source, linear.transposed(current)) for source, linear in node.terms]
            for source, earlier in steps:
                _add_to(pending, source, earlier)
        slopes = pending[0]
        return LinearForm(
            slopes, offset.addmv_(slopes, self.x), noise.addmv_(slopes.abs(), self.ranges[0].noise)
        )

    def _relax(self, index: int, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Replace each ReLU by a line below it if its coefficient is positive, and else by one above."""
        below, above, intercept = self._lines[index]
        negative = coefficients.clamp_max(0)
        return (coefficients * below).addcmul_(negative, above - below), negative @ intercept

    def _relu(self, index: int, node: Relu) -> Range:
        source = self.ranges[node.source]
        if not self._intervals_are_tight(node.source):
            self._tighten(node.source)
        top, bottom = source.upper.clamp_min(0), source.lower.clamp_max(0)
        chord = (top / (top - bottom)).nan_to_num_(0)
        self._lines[index] = (top > -bottom).double(), chord, -chord * bottom
        return Range(source.lower.clamp_min(0), top, source.gross * (top > 0), source.noise[:0])

    def _intervals_are_tight(self, index: int) -> bool:
        """Say whether a node is one layer away from an Linf box, apart from scaling."""
        layers = 0
        while index:
            node = self.graph.nodes[index]
            if isinstance(node, Relu) or len(node.terms) > 1:
                return False
            index, linear = node.terms[0]
            layers += not isinstance(linear, Scale)
        return layers <= 1 and self.region.norm == math.inf

    def _tighten(self, index: int) -> None:
        """Bound the unstable values of a node from both sides by back-substitution."""
        known = self.ranges[index]
        unstable = self.unstable(index)
        if not len(unstable):
            return
        windows = receptive_fields(self.graph, index)
        widest = self.graph.widest if windows is None else max(each.columns.shape[1] for each in windows)
        for values in unstable.split(max(LEAST_ROWS, BLOCK_VALUES // widest) // 2):
            if self.work >= self.most_work:
                return
            if windows is None:
                form = self.substitute_values(index, values, self._relax, negated=True)
                bounds = self.region.lower_bound(form.slopes) + form.offset - form.noise
            else:
                bounds = self._bound_in_windows(windows, values)
            lower, negated_upper = bounds.chunk(2)
            known.lower[values] = torch.fmax(known.lower[values], lower)
            known.upper[values] = torch.fmin(known.upper[values], -negated_upper)

    def _bound_in_windows(self, windows: list[Window], values: Tensor) -> Tensor:
        """Bound values and then their negatives from below, by substitution in their receptive fields."""
        count, channels = windows[0].columns.shape
        positions = values % count
        picks = self.x.new_zeros(len(values), channels).scatter_(1, values[:, None] // count, 1)
        current = torch.stack([picks, -picks])
        bounds = self.x.new_zeros(2, len(values))
        for window, below_it in zip(windows, [*windows[1:], None], strict=True):
            node = self.graph.nodes[window.node]
            if isinstance(node, Relu):
                below, above, intercept = (window.read(line, positions) for line in self._lines[window.node])
                negative = current.clamp_max(0)
                bounds += (negative * intercept).sum(2)
                current = (current * below).addcmul_(negative, above - below)
                continue
            terms = current * window.read(node.bias if node.terms else self.x, positions)
            noise = window.read(self.ranges[window.node].noise, positions)
            bounds += terms.addcmul_(current.abs(), noise, value=-1).sum(2)
            if window.matrix is not None and below_it is not None:
                self.work += 2 * len(values) * window.matrix.numel()
                current = (current @ window.matrix).mul_(below_it.inside.index_select(0, positions))
            elif node.terms:
                current = current * window.read(node.terms[0][1].weight, positions)
        region = self.region.mapped(lambda values: windows[-1].read(values, positions.repeat(2)))
        return bounds.flatten() + region.lower_bound(current.flatten(0, 1))

    def _affine(self, node: Affine) -> Range:
        """Propagate intervals through a node, with the sizes from which its rounding error follows."""
        if not node.terms:
            centre = self.x + self.region.centre
            extent = self.x.abs() + self.region.centre.abs() + self.region.half_width
            return self._with_noise(node, centre, self.region.half_width, extent, extent, extent)
        signed = node.bias.repeat(2, 1)
        sizes = node.bias.abs() * node.bias.new_tensor([[0], [1], [1]])
        for source, linear in node.terms:
            known = self.ranges[source]
            top, bottom = known.upper.clamp_min(0), known.lower.clamp_max(0)
            signed += linear.apply(torch.stack([(known.upper + known.lower) / 2, top + bottom]))
            width = (known.upper - known.lower) / 2
            sizes += linear.absolute.apply(torch.stack([width, top - bottom, known.gross]))
        centre, imbalance = signed
        spread, total, gross = sizes
        # `total` is P + N and `imbalance` is P - N, where P and N bound the sums of the terms of each sign.
        return self._with_noise(node, centre, spread, total, (total + imbalance.abs()) / 2, gross)

    def _with_noise(
        self, node: Affine, centre: Tensor, spread: Tensor, total: Tensor, partial: Tensor, gross: Tensor
    ) -> Range:
        """Widen a node's interval by its rounding error.

        `total` bounds the sum of the terms' sizes, and `partial` every partial sum in any order. With the
        unit roundoff u, each product is off by a few u of its size. Each addition is off by at most half a
        unit in the last place of `partial`, which is at most u times that. Adding an exact zero is free.
        """
        if not float(total.max()) < LARGEST_VALUE or not float(gross.max()) < math.inf:
            raise OutOfRangeError
        additions = 1
        largest_source = 0.0
        for source, linear in node.terms:
            extent = torch.maximum(-self.ranges[source].lower, self.ranges[source].upper)
            additions += min(linear.fan_in, int(extent.count_nonzero()))
            largest_source = max(largest_source, float(extent.max()))
        roundings = additions + ROUNDINGS_PER_PRODUCT
        roundoff = self.graph.roundoff
        growth = 1 / (1 - 2 * roundings * roundoff)  # of the sums, by the errors that they have gathered
        own_error = self._own_error * gross
        partial = (partial + own_error) * growth
        if node.terms and isinstance(node.terms[0][1], Dense | Convolution):  # an average rescales its sums
            partial = partial.log2().add_(1e-9).floor_().exp2_()
        underflow = 2 * roundings * torch.finfo(self.graph.precision).tiny * (1 + largest_source)
        noise = own_error.add_(underflow).add_(partial, alpha=additions * roundoff)
        noise.add_(total, alpha=ROUNDINGS_PER_PRODUCT * roundoff * growth)
        return Range(centre - spread - noise, centre + spread + noise, gross + noise, noise)

    @property
    def _own_error(self) -> float:
        """The error of any bound that the verifier computes, as a share of the bounded node's `gross` value.

        On its way to the input, a bound passes through a few sums for each node, none longer than the node or
        its source. The sizes of all their terms add up to no more than the gross value.
        """
        return OWN_ROUNDOFF * (self.graph.values + len(self.graph.nodes) ** 2)


def estimated_work(graph: Graph) -> float:
    """Estimate the cost of one `Crown`, in multiplications, if a quarter of the ReLUs are unstable."""
    layers = [node for node in graph.nodes if isinstance(node, Relu)][1:]
    rows = sum(node.size / 2 * graph.row_work[node.source] for node in layers)
    return WORK_PER_NODE * len(graph.nodes) + rows


def _add_to(pending: dict[int, Tensor], node: int, coefficients: Tensor) -> None:
    pending[node] = pending[node] + coefficients if node in pending else coefficients
