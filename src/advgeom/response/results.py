"""The result of measuring curvature in planes, and the reasons why a plane may have none."""

import math
from collections import Counter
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


WORDS = {
    Reason.MEASURED: "",
    Reason.PARALLEL: "the plane's vectors are parallel or zero",
    Reason.NOT_FINITE: "the response is NaN or infinite",
    Reason.SILENT: "the unit is silent or constant in the plane",
    Reason.NO_CONTOUR: "there is no contour at this level",
    Reason.SPLIT: "the contour is split into pieces",
    Reason.NOT_ACROSS: "the contour is closed, or does not cross the preferred axis once",
    Reason.NO_GRADIENT: "the gradient is zero",
    Reason.NOT_SMOOTH: "the Hessian misses the bend, as in a piecewise linear model: pass radius=",
}


def reasons(status: Tensor) -> list[str]:
    return [WORDS[code] for code in status.tolist()]


def finite_median(values: Tensor) -> float:
    return median(values[values.isfinite()])


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Curvature(RowResult):
    """One row per plane. The stimulus at (x, y) is centre + scale * (x * first axis + y * second axis).

    Positive curvature is exo-origin: the contour bends toward the preferred stimulus, and the response
    falls to either side of it. `attenuation` needs no contour, so it may be finite where `iso` is NaN.
    """

    units: Tensor
    contour: Tensor  # (p, 3): c0, c1, c2 of the fit x = c0 + c1 y + c2 y^2
    iso_error: Tensor  # that fit's RMS residual, in plane units
    attenuation: Tensor  # -c2 of the fit to the response along x = 2, as a share of high - low
    attenuation_error: Tensor  # that fit's RMS residual, as the same share
    low: Tensor  # the least response in the plane
    high: Tensor
    level: Tensor  # the response along the contour
    status: Tensor  # `Reason` values
    evaluations: Tensor  # stimuli shown
    partners: Tensor | None = None  # in a population: the second axis's row in `others`, or -1 if random
    maps: Tensor | None = None  # (p, y, x): every response, if asked for

    @property
    def iso(self) -> Tensor:
        """The contour's second-order coefficient, in plane units."""
        return self.contour[:, 2]

    @property
    def geometric(self) -> Tensor:
        """One over the contour's radius where it crosses the first axis, in stimulus units."""
        return 2 * self.iso / (1 + self.contour[:, 1] ** 2) ** 1.5 / self.settings["scale"]

    @property
    def reason(self) -> list[str]:
        """Why `iso` is NaN; empty where it is not."""
        return reasons(self.status)

    def kinds(self) -> dict[str, Tensor]:
        """A mask of the planes of each kind that occurs."""
        if self.partners is None:
            return {"given": torch.ones(len(self.units), dtype=torch.bool)}
        masks = {"comparison": self.partners >= 0, "random": self.partners < 0}
        return {kind: mask for kind, mask in masks.items() if mask.any()}

    def select(self, planes: Tensor) -> Self:
        """Only the planes of this mask or these indices."""
        return self[planes]

    def plot(self, **options: Any) -> "Figure":
        """Draw the main figure of this result."""
        from advgeom.response.figures import plot_curvature

        return plot_curvature(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        names = ("iso", "iso_error", "attenuation", "attenuation_error", "low", "high", "level", "reason")
        partners = {} if self.partners is None else {"partner": self.partners}
        return {"unit": self.units, **partners, **{name: getattr(self, name) for name in names}}

    def summary(self) -> dict[str, Any]:
        """Medians and shares are over the planes that have a value."""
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
