"""The result of comparing the neurons of several models or layers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.report.intervals import Interval
from advgeom.workflows.neurons.measures import MEASURES, difference, medians
from advgeom.workflows.neurons.result import Neurons

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Populations(Result):
    """Several layers of neurons that saw the same stimuli, in planes of the same centre and scale.

    Attributes
    ----------
    studies
        Each population's own result, which `populations[name]` gives too. Its name is that of its model, that
        of its layer if there is one model, or else "model: layer". The first is the baseline.
    notes
        Sentences on every guess that was made, and on what could not be measured.
    """

    studies: dict[str, Neurons]
    notes: list[str]

    def __getitem__(self, name: str) -> Neurons:
        """Return the result of one population."""
        if name not in self.studies:
            raise AdvgeomError(f"There is no population {name!r}. Choose from: {', '.join(self.studies)}.")
        return self.studies[name]

    @property
    def by_model(self) -> dict[str, list[str]]:
        """The names of each model's populations, from its first layer to its last."""
        groups: dict[str, list[str]] = {}
        for name, study in self.studies.items():
            groups.setdefault(study.model, []).append(name)
        return groups

    @cached_property
    def medians(self) -> dict[str, dict[str, Interval]]:
        """For each population and measure, the median over neurons with its 95% interval."""
        return {name: medians(study) for name, study in self.studies.items()}

    def differences(self, name: str, baseline: str | None = None) -> dict[str, Interval]:
        """Compare two populations.

        Parameters
        ----------
        name, baseline
            Their names. The default baseline is the first population.

        Returns
        -------
        dict
            For each measure that both have, the median of `name` less that of `baseline`, with its 95%
            interval over neurons. The interval is unbounded if either has under six neurons.

        Raises
        ------
        AdvgeomError
            If a name is unknown.
        """
        baseline = next(iter(self.studies)) if baseline is None else baseline
        ours, theirs = (self.medians[one] for one in (name, baseline) if self[one])
        return {key: difference(ours[key], theirs[key]) for key in MEASURES if key in ours and key in theirs}

    def plot(self, **options: Any) -> "Figure":
        """Draw each population's curvature, tuning and suppression with their intervals, and its controls'.

        The option `measures` lists other columns to draw, such as ["iso_random", "bandwidth"].
        """
        from advgeom.workflows.neurons.populations_page import plot

        return plot(self, **options)

    def page(self) -> str:
        """Write the report as one self-contained HTML page."""
        from advgeom.workflows.neurons.populations_page import page

        return page(self)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return each population's rows under its "model", and its "layer" if any model has several."""
        layered = len(self.by_model) < len(self.studies)
        rows = [
            {"model": study.model, **({"layer": study.layer} if layered else {}), **row}
            for study in self.studies.values()
            for row in study.rows()
        ]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name, math.nan) for row in rows] for name in names}

    def summary(self) -> dict[str, Any]:
        """Return the content of summary.json."""
        baseline, *others = self.studies
        return {
            "format": 1,
            "baseline": baseline,
            "scale": self.settings["scale"],
            "populations": {name: study.summary() for name, study in self.studies.items()},
            "medians": {name: _plain(estimates) for name, estimates in self.medians.items()},
            "differences": {name: _plain(self.differences(name)) for name in others},
            "notes": self.notes,
            "settings": self.settings,
            "versions": self.versions,
        }

    def __repr__(self) -> str:
        return f"Populations({list(self.studies)}, scale={self.settings['scale']:.3g})"

    def _repr_html_(self) -> str:
        from advgeom.report.findings import as_html
        from advgeom.workflows.neurons.populations_page import findings  # imports matplotlib

        return as_html(self, findings(self))


def _plain(estimates: dict[str, Interval]) -> dict[str, dict[str, float]]:
    return {name: estimate._asdict() for name, estimate in estimates.items()}
