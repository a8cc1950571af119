"""The result of studying a layer's neurons."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.core.results import Result
from advgeom.response import AttackPaths, Curvature, Selectivity
from advgeom.response.results import finite_median

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Neurons(Result):
    """Everything that the report shows, with one row per measured neuron."""

    model: str
    layer: str
    data: str | None
    width: int  # how many neurons the layer has
    units: Tensor
    preferred: Tensor  # (neurons, *input shape), of length one; zeros for a neuron that never responded
    curvature: Curvature  # every plane
    selectivity: Selectivity | None  # None if the inputs are not images and there is no data
    strongest: Tensor | None  # (first neurons, 4, *input shape): the inputs that excite each most
    paths: AttackPaths  # attacks on the first neurons, over the planes to their nearest neighbours
    classifier_paths: AttackPaths | None = None  # attacks on the whole model, if it classifies the data
    classifier_moves: list[tuple[str, str]] = field(
        default_factory=list
    )  # the classes that each goes between
    notes: list[str]
    seconds: dict[str, float]

    def plot(self, **options: Any) -> "Figure":
        """Draw the main figure of this result."""
        from advgeom.workflows.neurons.page import plot

        return plot(self, **options)

    def page(self) -> str:
        """Write the report as one self-contained HTML page."""
        from advgeom.workflows.neurons.page import page

        return page(self)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Curvatures are medians over the neuron's planes: all of them, then each kind."""
        planes = self.curvature
        own = [(planes.units == unit).nonzero()[:, 0] for unit in self.units]
        table: dict[str, Tensor | list[Any]] = {"unit": self.units, "planes": [len(rows) for rows in own]}
        table["fitted"] = [int(planes.iso[rows].isfinite().sum()) for rows in own]
        masks = {"": torch.tensor(True), **{f"_{kind}": mask for kind, mask in planes.kinds().items()}}
        for name in ("iso", "attenuation"):
            for suffix, mask in masks.items():
                values = getattr(planes, name).where(mask, torch.nan)
                table[name + suffix] = [finite_median(values[rows]) for rows in own]
        return table | (self.selectivity.measures() if self.selectivity else {})

    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        return {
            "format": 1,
            "model": self.model,
            "layer": self.layer,
            "data": self.data,
            "neurons": len(self.units),
            "curvature": self.curvature.summary(),
            "planes": {
                kind: self.curvature.select(m).summary() for kind, m in self.curvature.kinds().items()
            },
            "selectivity": self.selectivity.summary() if self.selectivity else None,
            "neuron_attack": self.paths.summary(),
            "classifier_attack": self.classifier_paths.summary() if self.classifier_paths else None,
            "notes": self.notes,
            "settings": self.settings,
            "seconds": self.seconds,
            "versions": self.versions,
        }

    def __repr__(self) -> str:
        iso = finite_median(self.curvature.iso)
        return f"Neurons({self.model!r}, {self.layer!r}, neurons={len(self.units)}, median_iso={iso:.3g})"

    def _repr_html_(self) -> str:
        from advgeom.report.findings import as_html  # imports matplotlib
        from advgeom.workflows.neurons.page import findings

        return as_html(self, findings(self))
