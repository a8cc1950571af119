"""How selective neurons are, for gratings and among natural stimuli."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import RowResult
from advgeom.core.validation import require_count, require_positive
from advgeom.models.borrowing import Model
from advgeom.response import gratings
from advgeom.response.natural import NaturalExperiment
from advgeom.response.open_response import OpenResponse, open_response
from advgeom.response.results import finite_median
from advgeom.threat.norms import unit_length

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GRATING_MEASURES = ("frequency", "orientation", "circular_variance", "bandwidth")
NATURAL_MEASURES = ("selected", "linear_selected", "angle", "linear_angle")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Selectivity(RowResult):
    """How selective neurons are, with one row per neuron.

    The fields on gratings are None unless the stimuli are images. The others need natural stimuli.

    Attributes
    ----------
    units
        The neurons' indices.
    frequency
        Of the gratings, in cycles per pixel.
    tuning
        The response to each orientation, as (neurons, orientations) over [0, 180) degrees.
    selected
        How many natural stimuli exceed the set share of the neuron's largest response.
    angle
        Their mean angle to its preferred stimulus in degrees, or NaN if there are none.
    linear_selected, linear_angle
        The same for a linear neuron with the preferred stimulus as its weights.
    strongest
        The rows of the four natural stimuli that excite it most.
    """

    units: Tensor
    frequency: Tensor | None = None
    tuning: Tensor | None = None
    selected: Tensor | None = None
    angle: Tensor | None = None
    linear_selected: Tensor | None = None
    linear_angle: Tensor | None = None
    strongest: Tensor | None = None

    @property
    def circular_variance(self) -> Tensor | None:
        """0 for a neuron that responds to one orientation, and 1 for a flat or silent one."""
        return None if self.tuning is None else gratings.circular_variance(self.tuning)

    @property
    def bandwidth(self) -> Tensor | None:
        """The tuning curve's full width at half height, in degrees."""
        return None if self.tuning is None else gratings.bandwidth(self.tuning)

    @property
    def orientation(self) -> Tensor | None:
        """The best stripes' angle in degrees, anticlockwise from the horizontal. NaN for a silent neuron."""
        if self.tuning is None:
            return None
        return (self.tuning.argmax(1) * 180 / self.tuning.shape[1]).where(self.tuning.amax(1) > 0, torch.nan)

    def measures(self) -> dict[str, Tensor]:
        """Return every measure that was taken, with one value per neuron."""
        found = {name: getattr(self, name) for name in GRATING_MEASURES + NATURAL_MEASURES}
        return {name: column for name, column in found.items() if column is not None}

    def plot(self, **options: Any) -> "Figure":
        """Draw the tuning curves, and histograms of the measures."""
        from advgeom.response.figures import plot_selectivity

        return plot_selectivity(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return the table behind `rows`, with one record per neuron."""
        return {"unit": self.units, **self.measures()}

    def summary(self) -> dict[str, Any]:
        """Return the counts, and each measure's median over the neurons."""
        medians = {f"median_{name}": finite_median(values) for name, values in self.measures().items()}
        medians.pop("median_orientation", None)  # an angle on a circle has no median
        return {"neurons": len(self.units), "stimuli": self.settings["stimuli"], **medians}


def selectivity(
    response: Model,
    units: Any,
    preferred: Any,
    stimuli: Any = None,
    *,
    amplitude: float = 1.0,
    centre: Any = None,
    orientations: int = 16,
    phases: int = 8,
    share: float = 0.5,
    masked: bool = True,
    batch_size: int | None = None,
    seed: int = 0,
) -> Selectivity:
    """Measure neurons' tuning to orientation, and their selectivity among natural stimuli.

    Both experiments follow Paiton et al. (2020). Gratings are shown at the peak frequency of each neuron's
    preferred stimulus. Orientations and phases are spaced evenly around their circles, whereas the
    authors' code counts both end points, and so one orientation twice.

    Parameters
    ----------
    response, batch_size, seed
        As for `curvature`.
    units
        The neurons' indices.
    preferred
        Each neuron's weights or preferred stimulus, as (units, ...).
    stimuli
        Natural inputs, as (n, ...), or None to show only gratings.
    amplitude
        Of the gratings.
    centre
        A blank stimulus other than zero. Gratings are added to it, and their responses are taken relative
        to its response. Angles and the linear neurons measure from it.
    orientations, phases
        How many of each the gratings have.
    share
        A natural stimulus is selected if it exceeds this share of the neuron's largest response.
    masked
        Take angles only where the envelope of the preferred image is at least half its peak.

    Returns
    -------
    Selectivity
        One row per neuron.

    Raises
    ------
    AdvgeomError
        If an argument is invalid, a response to a natural stimulus is not finite, or there is nothing to
        show because the stimuli are not images and there are no natural ones.

    Examples
    --------
    >>> stimuli = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])
    >>> found = selectivity(lambda s: s**2, [0], stimuli[:1], stimuli)
    >>> found.selected.item(), found.linear_selected.item()
    (1, 2)
    """
    require_positive("amplitude", amplitude)
    require_count("orientations", orientations, 4)
    require_count("phases", phases)
    require_positive("share", share)
    if share >= 1:
        raise AdvgeomError(f"share is {share!r}, but must lie between 0 and 1, such as 0.5.")
    with open_response(response, preferred, "preferred", batch_size, seed) as (opened, like):
        chosen = opened.as_units(units, len(like))
        weights = unit_length(opened.flatten(like))
        origin = opened.as_centres(centre, 1)
        shape = gratings.image_shape(tuple(opened.shape))
        natural = _natural_stimuli(opened, stimuli, required=shape is None)

        fields: dict[str, Any] = {}
        masks = torch.ones_like(weights)
        if shape is not None:
            fields |= gratings.GratingExperiment(
                response=opened,
                units=chosen,
                images=weights.reshape(len(weights), *shape).cpu(),
                centre=None if centre is None else origin,
                amplitude=amplitude,
                orientations=orientations,
                phases=phases,
            ).run()
            receptive_fields = fields.pop("mask").to(weights)
            masks = receptive_fields if masked else masks
        if natural is not None:
            fields |= NaturalExperiment(
                response=opened,
                units=chosen,
                weights=weights,
                masks=masks,
                stimuli=natural,
                centre=origin,
                share=share,
            ).run()
    settings = {"amplitude": amplitude, "phases": phases, "share": share, "masked": masked, "seed": seed}
    settings |= {"centred": centre is not None, "stimuli": 0 if natural is None else len(natural)}
    return Selectivity(units=chosen, **fields, settings=settings)


def _natural_stimuli(response: OpenResponse, stimuli: Any, *, required: bool) -> Tensor | None:
    """Check the user's natural stimuli, which are required if there are no gratings to show."""
    if stimuli is None and required:
        raise AdvgeomError(
            f"Stimuli of shape {tuple(response.shape)} are not images, so there are no gratings to show. "
            "Shape them as (channels, height, width), or pass natural stimuli."
        )
    if stimuli is None:
        return None
    checked = response.as_stimuli(stimuli, "stimuli")
    if not len(checked):
        raise AdvgeomError("stimuli is empty. Pass some, or None for gratings alone.")
    return checked
