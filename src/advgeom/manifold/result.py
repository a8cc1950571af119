"""The result of tracing examples through a model's layers."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from scipy.special import stdtrit
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MEASURES = ("ratio", "distance_original", "distance_predicted", "share_predicted", "distance_hull")
Pair = tuple[int, int]


class Curve(NamedTuple):
    """A measure's mean at each layer, and the confidence interval of that mean."""

    mean: Tensor
    low: Tensor
    high: Tensor
    examples: int


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Trace(Result):
    """One row per input and one column per layer. Rows that were not traced are NaN.

    The projected image of an example at a layer is sum_i w_i x_i, where x_i are the reference inputs
    with the k nearest activations, of any class, and w projects the example's activation onto their hull.
    Rubbish has no original class, so its `ratio` and `distance_original` are NaN.
    """

    layers: list[str]
    labels: Tensor | None  # (n,) the original classes; None for rubbish
    predicted: Tensor  # (n,) in a control, the class of the example that it stands beside
    traced: Tensor  # (n,) bool
    ratio: Tensor  # of the k nearest references of the original or predicted class, the share in the original
    distance_original: Tensor  # from the projected image to the hull of its k nearest inputs of that class
    distance_predicted: Tensor
    share_predicted: Tensor  # of the k nearest references of any class, the share in the predicted class
    distance_hull: Tensor  # from the activation to the hull of those k, in the layer's own units
    images: Tensor  # (m, layers, *input shape): the projected images of the rows `image_rows`
    image_rows: Tensor  # (m,)
    controls: dict[str, "Trace"] = field(default_factory=dict)  # "clean" and "noise", row for row

    @property
    def layer_titles(self) -> list[str]:
        """The layers' names for a reader. One that is only a number also says its kind: "4 (Linear)"."""
        return [
            name if any(map(str.isalpha, name)) or not kind else f"{name} ({kind})"
            for name, kind in zip_longest(self.layers, self.settings.get("kinds", ()))
        ]

    @property
    def crossing(self) -> Tensor:
        """The index of the layer from which each example stays on the predicted class's side.

        That side is `ratio` < 1/2, or for rubbish `share_predicted` > 1/2. -1 for an example that
        is not there at the last layer, or was not traced.
        """
        across = self.share_predicted > 0.5 if self.labels is None else self.ratio < 0.5
        stays = across.flip(1).cumprod(1).sum(1)
        return (len(self.layers) - stays).masked_fill(stays == 0, -1)

    def crossed(self, pair: Pair | None = None) -> Tensor:
        """The share of traced examples that have crossed by each layer."""
        crossing = self.crossing[self.select(pair), None]
        return ((crossing >= 0) & (crossing <= torch.arange(len(self.layers)))).double().mean(0)

    def pairs(self) -> dict[Pair, int]:
        """How many traced examples went from each original class to each predicted one, commonest first."""
        if self.labels is None:
            return {}
        moves = zip(self.labels[self.traced].tolist(), self.predicted[self.traced].tolist(), strict=True)
        return dict(Counter(sorted(moves)).most_common())

    def select(self, pair: Pair | None = None) -> Tensor:
        """The mask of traced rows: all of them, or those of one (original, predicted) pair."""
        if pair is None:
            return self.traced
        if self.labels is None:
            raise AdvgeomError("Rubbish has no original class, so it has no class pairs. Leave out pair=.")
        return self.traced & (self.labels == pair[0]) & (self.predicted == pair[1])

    def curve(self, measure: str = "ratio", *, pair: Pair | None = None, level: float = 0.95) -> Curve:
        """The mean of a measure by layer, with Student's t interval cut to the measure's range.

        The mean of no examples is NaN, and so is the interval of fewer than two.
        """
        if measure not in MEASURES:
            raise AdvgeomError(f"There is no measure {measure!r}. Choose from {', '.join(MEASURES)}.")
        if not 0 < level < 1:
            raise AdvgeomError(f"level is {level!r}, but must lie between 0 and 1, such as 0.95.")
        values = getattr(self, measure)[self.select(pair)].double()
        n, mean = len(values), values.mean(0)
        half = stdtrit(n - 1, (1 + level) / 2) * values.std(0) / math.sqrt(n) if n > 1 else math.nan
        top = math.inf if measure.startswith("distance") else 1
        return Curve(mean, (mean - half).clamp(0, top), (mean + half).clamp(0, top), n)

    def plot(self, **options: Any) -> "Figure":
        """Draw the main figure of this result."""
        from advgeom.manifold.figures import plot

        return plot(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """One record per input and layer."""
        n, depth = self.ratio.shape
        inputs = {"row": torch.arange(n), "label": self.labels, "predicted": self.predicted}
        inputs |= {"traced": self.traced, "crossing": self.crossing}
        return {
            **{name: c.repeat_interleave(depth) for name, c in inputs.items() if c is not None},
            "layer": self.layers * n,
            **{name: getattr(self, name).flatten() for name in MEASURES},
        }

    def summary(self) -> dict[str, Any]:
        """`crossing_layer` is the first layer by which half of the traced examples have crossed, if any."""
        crossed = self.crossed().tolist()
        return {
            "inputs": len(self.traced),
            "traced": int(self.traced.sum()),
            "layers": len(self.layers),
            "k": self.settings.get("k"),
            "crossed": crossed[-1],
            "crossing_layer": next((n for n, s in zip(self.layers, crossed, strict=True) if s >= 0.5), None),
        }
