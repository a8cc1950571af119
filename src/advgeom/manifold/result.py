"""The result of tracing examples through a model's layers."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from scipy.special import stdtrit
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.manifold.crossing import EVEN_SHARE, clean_in_class, first_lasting
from advgeom.manifold.measures import MEASURES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Pair = tuple[int, int]  # an original class and a predicted class
NO_NEIGHBOUR = -1  # the index in rows that were not traced


class Curve(NamedTuple):
    """A measure's mean at each layer, and the confidence interval of that mean."""

    mean: Tensor
    low: Tensor
    high: Tensor
    examples: int


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Trace(Result):
    """Where each example lies among the references, with one row per input and one column per layer.

    The projected image of an example at a layer is sum_i w_i x_i, where x_i are the reference inputs with
    the k nearest activations, of any class, and w projects the example's activation onto their convex hull
    (Pócoš, Bečková and Farkaš 2022). Rows that were not traced are NaN, and so are the three distances of
    rows that were not projected. `trace[rows]` selects inputs.

    Attributes
    ----------
    layers
        The layers' names, in the order in which they run.
    labels
        The original classes. Rubbish has None, and its `ratio` and `distance_original` are NaN.
    predicted
        The classes that the model gives. A control has that of the example that it stands beside.
    traced
        Which rows were traced.
    ratio
        Of the k nearest references of the original or the predicted class, the share in the original.
    distance_original, distance_predicted
        The distance from the projected image to the hull of its k nearest inputs of that class.
    share_predicted
        Of the k nearest references of any class, the share in the predicted class.
    distance_hull
        The distance from the activation to the hull of those k, in the layer's own units.
    images, image_rows
        The projected images of m inputs, as (m, layers, *input shape), and the rows of those inputs.
    neighbours
        The indices of the nearest references of any class, nearest first, as (n, layers, m). Of equally
        distant ones the lower index comes first. Rows that were not traced hold -1. Older files have None.
    controls
        The traces "clean" and "noise", row for row. Only some of their rows are traced.
    clean_in_class
        Where the clean input is on its own class's side, as measured or as estimated from the controls.
        It is None if the clean inputs are unknown, and in older files, where `controls` serve instead.
    """

    layers: list[str]
    labels: Tensor | None
    predicted: Tensor
    traced: Tensor
    ratio: Tensor
    distance_original: Tensor
    distance_predicted: Tensor
    share_predicted: Tensor
    distance_hull: Tensor
    images: Tensor
    image_rows: Tensor
    controls: dict[str, "Trace"] = field(default_factory=dict)
    clean_in_class: Tensor | None = None
    neighbours: Tensor | None = None

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Self:
        """Select some inputs, with their images and controls. A single index gives a trace with one row."""
        rows = torch.arange(len(self.traced))[index.cpu() if isinstance(index, Tensor) else index].view(-1)
        names = ("labels", "predicted", "traced", "neighbours", *MEASURES)
        by_input = {name: getattr(self, name) for name in names}
        by_input["clean_in_class"] = self._clean_in_class()
        image, row = (self.image_rows[:, None] == rows).nonzero().unbind(1)
        return replace(
            self,
            images=self.images[image],
            image_rows=row,
            controls={kind: control[rows] for kind, control in self.controls.items()},
            **{name: values[rows] for name, values in by_input.items() if values is not None},
        )

    def renumbered(self, rows: Tensor) -> Self:
        """Make `neighbours` index a larger set, of which the trace was given only `rows` as references."""
        if self.neighbours is None:
            return self
        return replace(
            self,
            neighbours=rows.cpu()[self.neighbours].where(self.neighbours != NO_NEIGHBOUR, NO_NEIGHBOUR),
            controls={kind: control.renumbered(rows) for kind, control in self.controls.items()},
        )

    @property
    def layer_titles(self) -> list[str]:
        """The layers' names for a reader. One that is only a number also says its kind: "4 (Linear)"."""
        return layer_titles(self.layers, self.settings.get("kinds", ()))

    @property
    def crossing(self) -> Tensor:
        """The index of the layer from which each example stays across, or -1 if there is none.

        An example is across where its `ratio` is below 1/2 while that of its clean input is above 1/2.
        For rows without a control of their own, the controls of the other rows decide which layers count.
        If the trace has no controls, all layers do. Rubbish is across where `share_predicted` is above 1/2.
        """
        across = self.share_predicted > EVEN_SHARE if self.labels is None else self.ratio < EVEN_SHARE
        counts = self._clean_in_class()
        return first_lasting(across if counts is None else across & counts)

    def crossed(self, pair: Pair | None = None) -> Tensor:
        """Return the share of traced examples, or of those of one `pair`, crossed by each layer."""
        crossing = self.crossing[self.select(pair), None]
        return ((crossing >= 0) & (crossing <= torch.arange(len(self.layers)))).double().mean(0)

    def pairs(self) -> dict[Pair, int]:
        """Count the traced examples of each (original, predicted) pair, commonest first."""
        if self.labels is None:
            return {}
        moves = zip(self.labels[self.traced].tolist(), self.predicted[self.traced].tolist(), strict=True)
        return dict(Counter(sorted(moves)).most_common())

    def select(self, pair: Pair | None = None) -> Tensor:
        """Return the mask of traced rows: all of them, or those of one `pair` (original, predicted)."""
        if pair is None:
            return self.traced
        if self.labels is None:
            raise AdvgeomError("Rubbish has no original class, so it has no class pairs. Leave out pair=.")
        return self.traced & (self.labels == pair[0]) & (self.predicted == pair[1])

    def curve(self, measure: str = "ratio", *, pair: Pair | None = None, level: float = 0.95) -> Curve:
        """Average a measure over the traced examples that have it, layer by layer.

        Parameters
        ----------
        measure
            The name of a measure, such as "ratio" or "distance_hull".
        pair
            An (original, predicted) pair of classes, to average only its examples.
        level
            The coverage of the confidence interval.

        Returns
        -------
        Curve
            The means with Student's t interval, cut to the measure's range. The mean of no examples is
            NaN, and so is the interval of fewer than two.

        Raises
        ------
        AdvgeomError
            If the trace lacks the measure, `level` is not between 0 and 1, or rubbish is asked for a pair.
        """
        measures = self._measures()
        if measure not in measures:
            raise AdvgeomError(f"There is no measure {measure!r}. Choose from {', '.join(measures)}.")
        _, lowest, highest = MEASURES[measure]
        values = measures[measure]
        return mean_curve(values[self.select(pair) & ~values.isnan().all(1)], level, lowest, highest)

    def plot(self, **options: Any) -> "Figure":
        """Draw the curves of the measures, layer by layer."""
        from advgeom.manifold.figures import plot

        return plot(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return the table behind `rows`, with one record per input and layer."""
        n, depth = self.ratio.shape
        inputs = {"row": torch.arange(n), "label": self.labels, "predicted": self.predicted}
        inputs |= {"traced": self.traced, "crossing": self.crossing}
        return {
            **{name: c.repeat_interleave(depth) for name, c in inputs.items() if c is not None},
            "layer": self.layers * n,
            **{name: values.flatten() for name, values in self._measures().items()},
        }

    def summary(self) -> dict[str, Any]:
        """Return headline values. `crossing_layer` is the first by which half have crossed, if any."""
        crossed = self.crossed().tolist()
        return {
            "inputs": len(self.traced),
            "traced": int(self.traced.sum()),
            "layers": len(self.layers),
            "k": self.settings.get("k"),
            "crossed": crossed[-1],
            "crossing_layer": next((n for n, s in zip(self.layers, crossed, strict=True) if s >= 0.5), None),
        }

    def _measures(self) -> dict[str, Tensor]:
        """Return the measures by name. A trace from an older file may lack the newer ones."""
        return {name: getattr(self, name) for name in MEASURES if getattr(self, name) is not None}

    def _clean_in_class(self) -> Tensor | None:
        if self.clean_in_class is None and "clean" in self.controls:
            return clean_in_class(self.ratio, self.controls["clean"].ratio)
        return self.clean_in_class


def layer_titles(layers: Sequence[str], kinds: Sequence[str]) -> list[str]:
    """Add its kind to the name of each layer that is only a number."""
    return [
        name if any(map(str.isalpha, name)) or not kind else f"{name} ({kind})"
        for name, kind in zip_longest(layers, kinds)
    ]


def mean_curve(values: Tensor, level: float, lowest: float, highest: float, widening: float = 1) -> Curve:
    """Average the rows of `values`, with Student's t interval times `widening`, cut to the values' range."""
    if not 0 < level < 1:
        raise AdvgeomError(f"level is {level!r}, but must lie between 0 and 1, such as 0.95.")
    n = len(values)
    mean = values.double().mean(0)
    error = values.double().std(0) / math.sqrt(n) if n > 1 else math.nan
    half = widening * stdtrit(max(n - 1, 1), (1 + level) / 2) * error
    return Curve(mean, (mean - half).clamp(lowest, highest), (mean + half).clamp(lowest, highest), n)
