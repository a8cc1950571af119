"""How selective neurons are, for gratings and among natural stimuli."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.core.validation import require_count, require_positive
from advgeom.models.borrowing import Model
from advgeom.response import gratings, natural
from advgeom.response.probe import probing
from advgeom.response.results import finite_median
from advgeom.threat.norms import unit_length

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GRATING_MEASURES = ("frequency", "orientation", "circular_variance", "bandwidth")
NATURAL_MEASURES = ("selected", "linear_selected", "angle", "linear_angle")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Selectivity(Result):
    """One row per neuron. Grating fields are None unless stimuli are images; the rest, without `stimuli`."""

    units: Tensor
    frequency: Tensor | None = None  # of the gratings, in cycles per pixel
    tuning: Tensor | None = None  # (neurons, orientations), over [0, 180) degrees
    selected: Tensor | None = None  # how many stimuli exceed the set share of the neuron's maximum
    angle: Tensor | None = None  # their mean angle to its preferred stimulus, in degrees; NaN for none
    linear_selected: Tensor | None = None  # the same for a linear neuron with that stimulus as its weights
    linear_angle: Tensor | None = None
    strongest: Tensor | None = None  # (neurons, 4): the rows of the stimuli that excite it most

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
        found = {name: getattr(self, name) for name in GRATING_MEASURES + NATURAL_MEASURES}
        return {name: column for name, column in found.items() if column is not None}

    def plot(self, **options: Any) -> "Figure":
        """Draw the main figure of this result."""
        from advgeom.response.figures import plot_selectivity

        return plot_selectivity(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        return {"unit": self.units, **self.measures()}

    def summary(self) -> dict[str, Any]:
        medians = {f"median_{name}": finite_median(c) for name, c in self.measures().items()}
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
    """Orientation tuning of each of `units`, and its selectivity among `stimuli` (Paiton et al. 2020).

    preferred: (units, ...), each neuron's weights or preferred stimulus. Gratings of `amplitude` are
    shown at its peak frequency. Orientations and phases are spaced evenly around their circles; the
    authors' code counts both end points, and so one orientation twice.
    stimuli: (n, ...) natural inputs. One is selected if it exceeds `share` of the neuron's maximum.
    masked: take angles only where the preferred image's envelope is at least half its peak.
    centre: a blank stimulus other than zero. Gratings are added to it, their responses are taken
    relative to its response, and angles and the linear neuron measure from it.
    """
    require_positive("amplitude", amplitude)
    require_count("orientations", orientations, 4)
    require_count("phases", phases)
    require_positive("share", share)
    if share >= 1:
        raise AdvgeomError(f"share is {share!r}, but must lie between 0 and 1, such as 0.5.")
    with probing(response, preferred, "preferred", batch_size, seed) as (probe, like):
        chosen, weights = probe.units(units, len(like)), unit_length(probe.flat(like))
        origin, shape = probe.centres(centre, 1), gratings.image_shape(tuple(probe.shape))
        shown = None if stimuli is None else probe.stimuli(stimuli, "stimuli")
        if shown is not None and not len(shown):
            raise AdvgeomError("stimuli is empty. Pass some, or None for gratings alone.")
        if shape is None and shown is None:
            raise AdvgeomError(
                f"Stimuli of shape {tuple(probe.shape)} are not images, so there are no gratings to show. "
                "Shape them as (channels, height, width), or pass natural stimuli."
            )

        def show_gratings(rows: slice) -> list[Tensor]:
            assert shape is not None
            found = []
            for unit, weight in zip(chosen[rows], weights[rows], strict=True):
                peak, envelope = gratings.analyse(weight.reshape(shape))
                waves = amplitude * gratings.gratings(shape, peak, orientations, phases)
                curve = gratings.tuning(probe, unit, waves, None if centre is None else origin)
                mask = (envelope >= envelope.max() / 2).expand(shape).flatten()
                found.append((torch.tensor(peak), curve, mask))
            return [torch.stack(column).cpu() for column in zip(*found, strict=True)]

        fields: dict[str, Any] = {}
        masks, job = torch.ones_like(weights), (chosen, weights, origin, centre is None)
        if shape is not None:
            frequency, curves = torch.zeros(len(like)), weights.new_zeros(len(like), orientations).cpu()
            groups, options = list(probe.batches(len(like))), (amplitude, orientations, phases)
            tuned = probe.chunks(show_gratings, groups, job, options, title="Showing gratings")
            for rows, values in zip(groups, tuned, strict=True):
                frequency[rows], curves[rows], inside = values
                masks[rows] = inside.to(masks) if masked else 1
            fields |= {"frequency": frequency, "tuning": curves}
        if shown is not None:
            select = lambda _: natural.select(probe, chosen, weights, masks, shown, origin, share)  # noqa: E731
            fields |= probe.chunks(select, [None], job, masks, shown, share, title="Selecting stimuli")[0]
    settings = {"amplitude": amplitude, "phases": phases, "share": share, "masked": masked, "seed": seed}
    settings |= {"centred": centre is not None, "stimuli": 0 if shown is None else len(shown)}
    return Selectivity(units=chosen, **fields, settings=settings)
