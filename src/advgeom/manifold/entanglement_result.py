"""The result of measuring how far examples lie among clean inputs."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.manifold.result import Curve, layer_titles, mean_curve

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REFERENCES = "references"
CLEAN = "clean"
NO_CLASS = -1  # the label of rubbish
# Each point enters the loss twice, in its own term and as a neighbour in others. As for any mean over pairs,
# that about doubles the standard error that the terms alone would suggest.
PAIR_WIDENING = 2


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Entanglement(Result):
    """The soft nearest-neighbour loss of each set by layer, and the p points that were drawn for it.

    Attributes
    ----------
    layers
        The layers' names, in the order in which they run.
    sets
        The name "references", then those of the examples' sets, and last "clean" if clean inputs are known.
        That control holds the clean inputs of the first set that has any.
    member
        Each point's set, as an index into `sets`.
    rows_in_set
        Each point's row in the references or the examples as they were passed, by which its input is found.
    labels, predicted
        Each point's true class, or -1 for rubbish, and the class that the model gives it.
    losses
        For each set, the terms whose mean is its loss, as (terms, layers).
    coordinates
        Each point's place on each layer's map, as (p, layers, 2), or None without maps. A map shows what lies
        together. Its axes, and the distances between its clusters, mean nothing.
    """

    layers: list[str]
    sets: list[Any]
    member: Tensor
    rows_in_set: Tensor
    labels: Tensor
    predicted: Tensor
    losses: dict[Any, Tensor]
    coordinates: Tensor | None = None

    @property
    def layer_titles(self) -> list[str]:
        """The layers' names for a reader, as in `Trace`."""
        return layer_titles(self.layers, self.settings.get("kinds", ()))

    def points(self, name: Any) -> Tensor:
        """Return the mask of one set's points."""
        if name not in self.sets:
            raise AdvgeomError(f"There is no set {name!r}. Choose from: {', '.join(map(repr, self.sets))}.")
        return self.member == self.sets.index(name)

    def curve(self, name: Any = "examples", *, level: float = 0.95) -> Curve:
        """Return one set's loss by layer.

        Parameters
        ----------
        name
            A set. Its loss is about log(2) = 0.69 where its points cannot be told from references, and 0
            where they lie apart. That of "references" is 0 where their classes lie apart.
        level
            The coverage of the confidence interval, which is approximate as the terms share their points.

        Returns
        -------
        Curve
            The loss and its interval, with the number of the set's points. Under two points give NaN.

        Raises
        ------
        AdvgeomError
            If there is no such set, or `level` is not between 0 and 1.
        """
        points = int(self.points(name).sum())
        curve = mean_curve(self.losses[name], level, 0, math.inf, widening=PAIR_WIDENING)
        return curve._replace(examples=points)

    def renumbered(self, rows: Tensor) -> Self:
        """Make the references' `rows_in_set` index a larger set, of which only `rows` were passed."""
        mask = self.points(REFERENCES)
        return replace(
            self, rows_in_set=self.rows_in_set.masked_scatter(mask, rows.cpu()[self.rows_in_set[mask]])
        )

    def plot(self, **options: Any) -> "Figure":
        """Draw the losses by layer, and any maps. `layers` names the maps, and `classes` the classes."""
        from advgeom.manifold.map_figures import plot

        return plot(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return the table behind `rows`, with one record per set and layer."""
        mean, low, high, _ = zip(*map(self.curve, self.sets), strict=True)
        return {
            "set": [name for name in self.sets for _ in self.layers],
            "layer": self.layers * len(self.sets),
            **{name: torch.cat(values) for name, values in (("loss", mean), ("low", low), ("high", high))},
        }

    def summary(self) -> dict[str, Any]:
        """Return the layers, and each set's loss at each of them."""
        return {
            "layers": self.layers,
            "points": len(self.member),
            "maps": self.coordinates is not None,
            "loss": {str(name): self.curve(name).mean.tolist() for name in self.sets},
        }

    def __repr__(self) -> str:
        last = ", ".join(f"{name}={float(self.curve(name).mean[-1]):.3g}" for name in self.sets)
        return f"Entanglement(at {self.layers[-1]!r}: {last})"
