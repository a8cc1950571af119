"""How selective neurons are, for gratings and among natural stimuli."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import RowResult
from advgeom.core.validation import require_count, require_positive
from advgeom.models.borrowing import Model
from advgeom.response import gratings
from advgeom.response.battery import CONTRASTS, Battery
from advgeom.response.control import Control, drives_by_neuron
from advgeom.response.invariance import find_invariance
from advgeom.response.natural import NaturalExperiment
from advgeom.response.open_response import OpenResponse, open_response
from advgeom.response.results import finite_median
from advgeom.response.screen import receptive_fields
from advgeom.threat.norms import unit_length

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GRATING_MEASURES = ("frequency", "orientation", "circular_variance", "bandwidth")
NATURAL_MEASURES = ("selected", "linear_selected", "angle", "linear_angle", "active")
THRESHOLD_MEASURES = ("threshold_circular_variance", "threshold_selected")
CONTROLLED = ("circular_variance", "bandwidth", "selected", "angle", "active")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Selectivity(RowResult):
    """How selective neurons are, with one row per neuron.

    The fields on gratings are None unless the stimuli are images. The others need natural stimuli.

    A neuron's control is a pointwise neuron with the same preferred stimulus, the same response along it,
    and a threshold at which it is active for the same share of the natural stimuli.

    Attributes
    ----------
    units
        The neurons' indices.
    frequency
        Of the gratings, in cycles per pixel.
    tuning
        The response to each orientation, as (neurons, orientations) over [0, 180) degrees.
    width
        The `bandwidth`, as it was measured.
    active
        The share of natural stimuli whose response is not zero.
    selected
        How many natural stimuli exceed the set share of the neuron's largest response.
    angle
        Their mean angle to its preferred stimulus in degrees, or NaN if there are none. It is taken to the
        nearest sign and phase of that stimulus, for a neuron that ignores those.
    linear_selected, linear_angle
        The same for a linear neuron with the preferred stimulus as its weights.
    strongest
        The rows of the four natural stimuli that excite it most.
    control_tuning, control_bandwidth, control_active, control_selected, control_angle
        The same for its control.
    threshold_tuning, threshold_selected
        The same for a second control, max(w . x - t, 0), whose t >= 0 is raised to match the share of active
        responses. It is the harder one to beat where the neuron saturates.
    quadrature
        For a phase-invariant neuron, the flat stimulus a quarter cycle from its preferred one. Else zeros.
    battery
        The standard tests, if they were asked for.
    """

    units: Tensor
    frequency: Tensor | None = None
    tuning: Tensor | None = None
    selected: Tensor | None = None
    angle: Tensor | None = None
    linear_selected: Tensor | None = None
    linear_angle: Tensor | None = None
    strongest: Tensor | None = None
    width: Tensor | None = None
    active: Tensor | None = None
    control_tuning: Tensor | None = None
    control_bandwidth: Tensor | None = None
    control_active: Tensor | None = None
    control_selected: Tensor | None = None
    control_angle: Tensor | None = None
    threshold_tuning: Tensor | None = None
    threshold_selected: Tensor | None = None
    quadrature: Tensor | None = None
    battery: Battery | None = None

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Self:
        """Select some neurons."""
        return replace(RowResult.__getitem__(self, index), battery=self.battery and self.battery[index])

    @property
    def circular_variance(self) -> Tensor | None:
        """0 for a neuron that responds to one orientation, and 1 for a flat or silent one."""
        return None if self.tuning is None else gratings.circular_variance(self.tuning)

    @property
    def control_circular_variance(self) -> Tensor | None:
        """The same for the control, but NaN if it is silent, which would make any neuron look sharp."""
        if self.control_tuning is None:
            return None
        return gratings.circular_variance(self.control_tuning).where(self.control_tuning.any(1), torch.nan)

    @property
    def threshold_circular_variance(self) -> Tensor | None:
        """The same for the plain threshold."""
        return None if self.threshold_tuning is None else gratings.circular_variance(self.threshold_tuning)

    @property
    def bandwidth(self) -> Tensor | None:
        """The full width at half height in degrees, or NaN if the response never falls that far."""
        if self.width is None and self.tuning is not None:  # a result of release 0.1.0
            return gratings.bandwidth(self.tuning)
        return self.width

    @property
    def phase_invariant(self) -> Tensor | None:
        """Whether the neuron keeps half its response at every phase of its preferred stimulus."""
        return None if self.quadrature is None else self.quadrature.any(1)

    @property
    def orientation(self) -> Tensor | None:
        """The best stripes' angle in degrees, anticlockwise from the horizontal. NaN for a silent neuron."""
        if self.tuning is None:
            return None
        return (self.tuning.argmax(1) * 180 / self.tuning.shape[1]).where(self.tuning.amax(1) > 0, torch.nan)

    def measures(self) -> dict[str, Tensor]:
        """Return every measure that was taken, with one value per neuron."""
        controls = (f"control_{name}" for name in CONTROLLED)
        names = *GRATING_MEASURES, *NATURAL_MEASURES, *controls, *THRESHOLD_MEASURES, "phase_invariant"
        found = {name: column for name in names if (column := getattr(self, name)) is not None}
        return found | (self.battery.measures() if self.battery else {})

    def plot(self, **options: Any) -> "Figure":
        """Draw the tuning curves, and histograms of the measures."""
        from advgeom.response.tuning_figures import plot_selectivity

        return plot_selectivity(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return the table behind `rows`, with one record per neuron."""
        return {"unit": self.units, **self.measures()}

    def summary(self) -> dict[str, Any]:
        """Return the counts, and each measure's median over the neurons."""
        measures = self.measures()
        measures.pop("orientation", None)  # an angle on a circle has no median
        counts = {"neurons": len(self.units), "stimuli": self.settings["stimuli"]}
        if "phase_invariant" in measures:
            counts["phase_invariant"] = int(measures.pop("phase_invariant").sum())
        return counts | {f"median_{name}": finite_median(values) for name, values in measures.items()}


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
    battery: bool = False,
    batch_size: int | None = None,
    seed: int = 0,
) -> Selectivity:
    """Measure neurons' tuning to orientation, and their selectivity among natural stimuli.

    Both experiments follow Paiton et al. (2020). Gratings are shown at the peak frequency of each neuron's
    preferred stimulus. Orientations and phases are spaced evenly around their circles, whereas the
    authors' code counts both end points, and so one orientation twice. Each neuron's pointwise control
    goes through the same experiments, because a threshold alone makes a neuron look selective.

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
        How many of each the tuning curve has. The bandwidth is found by bisection, and depends on neither.
    share
        A natural stimulus is selected if it exceeds this share of the neuron's largest response.
    masked
        Take angles only where the envelope of the preferred image is at least half its peak.
    battery
        With images, also test frequency, phase, contrast, size and plaids. See `Battery`.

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

        experiment, masks = None, torch.ones_like(weights)
        if shape is not None:
            images = weights.reshape(len(weights), *shape).cpu()
            experiment = gratings.GratingExperiment(
                response=opened,
                units=chosen,
                images=images,
                fields=receptive_fields(images),
                centre=origin,
                relative=centre is not None,
                amplitude=amplitude,
                orientations=orientations,
                phases=phases,
                battery=battery,
            )
            if masked:
                masks = experiment.fields.mask[:, None].expand(images.shape).flatten(1).to(weights)

        reach = _reach(opened, weights, origin, natural, 0 if shape is None else amplitude)
        invariance = find_invariance(opened, chosen, weights, origin, reach)
        span = reach * max(CONTRASTS) if battery else reach
        control = Control.measure(opened, chosen, weights, origin, span)
        plain = control.rectified()
        fields: dict[str, Any] = {}
        if natural is not None:
            fields, control, plain = NaturalExperiment(
                response=opened,
                units=chosen,
                weights=weights,
                invariance=invariance,
                masks=masks,
                stimuli=natural,
                centre=origin,
                share=share,
            ).run(control)
        fields |= {} if experiment is None else _grating_fields(experiment, control, plain)
    settings = {"amplitude": amplitude, "phases": phases, "share": share, "masked": masked, "seed": seed}
    settings |= {"centred": centre is not None, "stimuli": 0 if natural is None else len(natural)}
    return Selectivity(units=chosen, quadrature=invariance.quadrature.cpu(), **fields, settings=settings)


def _reach(
    response: OpenResponse, weights: Tensor, centre: Tensor, stimuli: Tensor | None, amplitude: float
) -> Tensor:
    """Return the largest drive that a grating or a natural stimulus can give each neuron, on the CPU."""
    reach = amplitude * weights.abs().sum(1).cpu()
    if stimuli is not None:
        for rows, drives in drives_by_neuron(response, weights, centre, stimuli):
            reach[rows] = reach[rows].maximum(drives.abs().amax(1))
    return reach


def _grating_fields(
    experiment: gratings.GratingExperiment, control: Control, plain: Control
) -> dict[str, Any]:
    """Show gratings to the neurons and to their controls, and return those fields of a `Selectivity`."""
    own: dict[str, Any] = experiment.run()
    pointwise: dict[str, Any] = experiment.run_control(control)
    fields = {
        "frequency": experiment.fields.frequency.float(),
        "tuning": own.pop("tuning"),
        "width": own.pop("width"),
        "control_tuning": pointwise.pop("tuning"),
        "control_bandwidth": pointwise.pop("width"),
        "threshold_tuning": experiment.tuning_of(plain),
    }
    if experiment.battery:
        units = experiment.units
        fields["battery"] = Battery(units=units, **own, control=Battery(units=units, **pointwise))
    return fields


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
