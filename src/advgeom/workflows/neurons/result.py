"""The result of studying a layer's neurons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from advgeom.core.results import RowResult
from advgeom.response import AttackPaths, Curvature, Selectivity
from advgeom.response.results import finite_median

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURED = 24  # neurons that get a card in the report, and whose strongest inputs are stored for it


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Neurons(RowResult):
    """Everything that the report of `neurons` shows, with one row per measured neuron.

    Attributes
    ----------
    model, layer, data
        Their names.
    width
        How many neurons the layer has.
    units
        The neurons that were measured.
    preferred
        Their preferred stimuli, of length one. A neuron that never responded has zeros.
    curvature
        Every plane of every neuron.
    phase_planes
        The plane of the two phases of each phase-invariant neuron, or None if there are no such neurons.
    selectivity
        None if there is no data and the inputs are not images.
    strongest
        The four real inputs that most excite each of the first 24 neurons, as (neurons, 4, ...).
    paths
        Attacks on the first neurons, over the planes that they share with their most similar neurons.
    classifier_paths
        Attacks on the whole model, if it classifies the data.
    classifier_moves
        The names of the two classes that each of those attacks goes between.
    notes
        Sentences on every guess that was made, and on what could not be measured.
    seconds
        The time that each stage took.
    """

    model: str
    layer: str
    data: str | None
    width: int
    units: Tensor
    preferred: Tensor
    curvature: Curvature
    phase_planes: Curvature | None = None
    selectivity: Selectivity | None
    strongest: Tensor | None
    paths: AttackPaths
    classifier_paths: AttackPaths | None = None
    classifier_moves: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str]
    seconds: dict[str, float]

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Self:
        """Select some neurons with their planes and paths. `strongest` is None unless all of them had it."""
        numbered = replace(self, units=torch.arange(len(self.units)), strongest=None)
        rows = RowResult.__getitem__(numbered, index).units
        units, pictured = self.units[rows], rows[:PICTURED]
        strongest = None
        if self.strongest is not None and (pictured < len(self.strongest)).all():
            strongest = self.strongest[pictured]
        phases = self.phase_planes and self.phase_planes[torch.isin(self.phase_planes.units, units)]
        return replace(
            self,
            units=units,
            preferred=self.preferred[rows],
            curvature=self.curvature[torch.isin(self.curvature.units, units)],
            phase_planes=phases if phases and len(phases.units) else None,
            selectivity=None if self.selectivity is None else self.selectivity[rows],
            strongest=strongest,
            paths=self.paths[torch.isin(self.paths.planes.units, units)],
        )

    def plot(self, **options: Any) -> "Figure":
        """Draw the histograms of curvature and selectivity."""
        from advgeom.workflows.neurons.page import plot

        return plot(self, **options)

    def page(self) -> str:
        """Write the report as one self-contained HTML page."""
        from advgeom.workflows.neurons.page import page

        return page(self)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return the table behind `rows`. Curvatures are medians over a neuron's planes, then by kind."""
        planes = self.curvature
        planes_by_neuron = [(planes.units == unit).nonzero()[:, 0] for unit in self.units]
        table: dict[str, Tensor | list[Any]] = {
            "unit": self.units,
            "planes": [len(rows) for rows in planes_by_neuron],
            "fitted": [int(planes.iso[rows].isfinite().sum()) for rows in planes_by_neuron],
        }
        masks = {"": torch.tensor(True)} | {f"_{kind}": mask for kind, mask in planes.kinds().items()}
        for name, values in (("iso", planes.iso), ("attenuation", planes.attenuation)):
            for suffix, mask in masks.items():
                of_kind = values.where(mask, torch.nan)
                table[name + suffix] = [finite_median(of_kind[rows]) for rows in planes_by_neuron]
        if self.phase_planes is not None:
            fits = dict(zip(self.phase_planes.units.tolist(), self.phase_planes.iso.tolist(), strict=True))
            table["iso_phase"] = [fits.get(unit, math.nan) for unit in self.units.tolist()]
        return table | (self.selectivity.measures() if self.selectivity else {})

    def summary(self) -> dict[str, Any]:
        """Return the content of summary.json."""
        return {
            "format": 1,
            "model": self.model,
            "layer": self.layer,
            "data": self.data,
            "neurons": len(self.units),
            "curvature": self.curvature.summary(),
            "planes": {kind: self.curvature[mask].summary() for kind, mask in self.curvature.kinds().items()},
            "phase_planes": self.phase_planes.summary() if self.phase_planes else None,
            "selectivity": self.selectivity.summary() if self.selectivity else None,
            "neuron_attack": self.paths.summary(),
            "classifier_attack": self.classifier_paths.summary() if self.classifier_paths else None,
            "notes": self.notes,
            "settings": self.settings,
            "seconds": self.seconds,
            "versions": self.versions,
        }

    def __repr__(self) -> str:
        kinds = self.curvature.kinds().items()
        isos = "".join(f", iso_{kind}={finite_median(self.curvature.iso[mask]):.3g}" for kind, mask in kinds)
        return f"Neurons({self.model!r}, {self.layer!r}, neurons={len(self.units)}{isos})"

    def _repr_html_(self) -> str:
        from advgeom.report.findings import as_html
        from advgeom.workflows.neurons.findings import findings

        return as_html(self, findings(self))
