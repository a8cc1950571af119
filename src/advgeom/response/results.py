"""The result of measuring curvature in planes, and the reasons why a plane may have none."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from advgeom.attacks.result import median
from advgeom.core.results import RowResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FLAT = 1e-4  # coefficients below this, in plane units, are rounding


class Reason(IntEnum):
    """Why a curvature is NaN."""

    MEASURED = 0
    PARALLEL = 1
    NOT_FINITE = 2
    SILENT = 3
    NO_CONTOUR = 4
    SPLIT = 5
    NOT_ACROSS = 6
    NO_GRADIENT = 7
    NOT_SMOOTH = 8
    NO_ROOM = 9


EXPLANATIONS = {
    Reason.MEASURED: "",
    Reason.PARALLEL: "the plane's vectors are parallel or zero",
    Reason.NOT_FINITE: "the response is NaN or infinite",
    Reason.SILENT: "the unit is silent or constant in the plane",
    Reason.NO_CONTOUR: "there is no contour at this level",
    Reason.SPLIT: "the contour is split into pieces",
    Reason.NOT_ACROSS: "the contour closes around a peak, or does not cross the preferred axis once",
    Reason.NO_GRADIENT: "the gradient is zero",
    Reason.NOT_SMOOTH: "the Hessian misses the bend, as in a piecewise linear model: pass radius=",
    Reason.NO_ROOM: "the bounds leave no room for a plane",
}


def reasons(status: Tensor) -> list[str]:
    """Put `Reason` values into words. The text is empty for a value that was measured."""
    return [EXPLANATIONS[code] for code in status.tolist()]


def finite_median(values: Tensor) -> float:
    """Return the median of the finite values, or NaN if there are none."""
    return median(values[values.isfinite()])


def geometric_curvature(contour: Tensor) -> Tensor:
    """Return 2 c2 / (1 + c1^2)^(3/2), the curvature at y = 0 of each parabola x = c0 + c1 y + c2 y^2."""
    return 2 * contour[:, 2] / (1 + contour[:, 1] ** 2) ** 1.5


def concatenated(chunks: Iterable[dict[str, Tensor]]) -> dict[str, Any]:
    """Join the fields that the chunks of a job have computed, in order. There must be at least one chunk."""
    parts = list(chunks)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Curvature(RowResult):
    """The curvature of neurons' responses, with one row per plane.

    The stimulus at (x, y) is centre + scale * (x * first axis + y * second axis). Positive curvature is
    exo-origin: the contour bends toward the preferred stimulus, and the response falls to either side of it.

    Attributes
    ----------
    units
        The neuron that was measured.
    contour
        The coefficients c0, c1 and c2 of the fit x = c0 + c1 y + c2 y^2 to the contour. If the contour closes
        around the centre, this is the parabola that bends as it does on the first axis.
    iso_error
        That fit's RMS residual, in plane units.
    attenuation
        -c2 of the fit to the response along x = 2, as a share of high - low. It needs no contour, so it may
        be finite where `iso` is NaN.
    attenuation_error
        That fit's RMS residual, as the same share.
    low, high
        The least and the greatest response in the plane.
    level
        The response along the contour.
    status
        `Reason` values, which say why `iso` is NaN.
    evaluations
        How many stimuli were shown.
    partners
        In a population, the row of `others` that gave the second axis, or -1 in a random plane.
    maps
        Every response, indexed [plane, y, x], if maps were asked for.
    """

    units: Tensor
    contour: Tensor
    iso_error: Tensor
    attenuation: Tensor
    attenuation_error: Tensor
    low: Tensor
    high: Tensor
    level: Tensor
    status: Tensor
    evaluations: Tensor
    partners: Tensor | None = None
    maps: Tensor | None = None

    @property
    def iso(self) -> Tensor:
        """The contour's second-order coefficient, in plane units."""
        return self.contour[:, 2]

    @property
    def geometric(self) -> Tensor:
        """One over the contour's radius where it crosses the first axis, in stimulus units."""
        return geometric_curvature(self.contour) / self.settings["scale"]

    @property
    def reason(self) -> list[str]:
        """Why `iso` is NaN; empty where it is not."""
        return reasons(self.status)

    def kinds(self) -> dict[str, Tensor]:
        """Return a mask for each kind of plane that occurs: "comparison" and "random", or "given"."""
        if self.partners is None:
            return {"given": torch.ones(len(self.units), dtype=torch.bool)}
        masks = {"comparison": self.partners >= 0, "random": self.partners < 0}
        return {kind: mask for kind, mask in masks.items() if mask.any()}

    def select(self, planes: Tensor) -> Self:
        """Return only some `planes`, given by a mask or by indices."""
        return self[planes]

    def plot(self, **options: Any) -> "Figure":
        """Draw the first few maps if there are any, and otherwise histograms of the two curvatures."""
        from advgeom.response.figures import plot_curvature

        return plot_curvature(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return the table behind `rows`, with one record per plane."""
        names = ("iso", "iso_error", "attenuation", "attenuation_error", "low", "high", "level", "reason")
        partners = {} if self.partners is None else {"partner": self.partners}
        return {"unit": self.units, **partners, **{name: getattr(self, name) for name in names}}

    def summary(self) -> dict[str, Any]:
        """Return counts, and medians and shares over the planes that have a value."""
        iso = self.iso[self.iso.isfinite()]
        return {
            "planes": len(self.units),
            "measured": len(iso),
            "scale": self.settings["scale"],
            "level": self.settings["level"],
            "median_iso": median(iso),
            "median_attenuation": finite_median(self.attenuation),
            "exo_origin": float((iso > FLAT).double().mean()) if len(iso) else math.nan,
            "median_iso_error": finite_median(self.iso_error),
            "unmeasured": dict(Counter(filter(None, self.reason)).most_common()),
        }
