"""The second-order fits of Paiton et al. (2020) to a plane's contour and to its last column."""

import math
from dataclasses import dataclass

import numpy as np
from contourpy import LineType, contour_generator
from numpy import ndarray

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count, require_positive
from advgeom.response.grid import Grids, Measure, axis
from advgeom.response.results import Reason

MAX_POINTS = 1024
CHUNK_POINTS = 1 << 20  # grid points in memory at once
SHARED_PLANES = 128  # workers get eight chunks to share, unless those would be smaller than this


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """How planes are sampled and fitted. `curvature` describes the options."""

    scale: float = 1.0
    level: float | str = 0.5
    mirror: bool = True
    outermost: bool = False
    points: int = 30
    maps: bool = False

    def __post_init__(self) -> None:
        require_positive("scale", self.scale)
        require_count("points", self.points, 6)
        if self.points > MAX_POINTS or self.points % 2:
            raise AdvgeomError(f"points is {self.points}, but must be even and at most {MAX_POINTS}.")
        if self.level != "centre" and not (
            isinstance(self.level, float | np.floating) and 0 < self.level < 1
        ):
            raise AdvgeomError(f'level is {self.level!r}, but must lie between 0 and 1, or be "centre".')

    def chunks(self, planes: int, most: int) -> list[slice]:
        """Slices of at most `most` planes. There is always one, so that no planes give empty results."""
        shared = max(SHARED_PLANES, 16 * math.ceil(planes / 128))
        size = max(1, min(most, CHUNK_POINTS // self.points**2, shared))
        return [slice(start, start + size) for start in range(0, max(planes, 1), size)]

    def run(self, measure: Measure, usable: ndarray, precision: float) -> dict[str, ndarray]:
        """The per-plane fields of a `Curvature`. Planes that are not `usable` have parallel axes."""
        grids, middle = Grids(measure, usable, self.points), self.points // 2
        at_centre = np.full(len(usable), np.nan)
        if isinstance(self.level, str):
            planes, zeros = np.flatnonzero(usable), np.zeros(usable.sum())
            at_centre[planes] = measure(planes, zeros, zeros)
            grids.evaluations += usable
            grids.usable &= np.isfinite(at_centre)
            grids.visit_lattice(np.array([middle - 1, middle]), np.array([middle - 1, middle]))

        def level() -> ndarray:
            if isinstance(self.level, str):
                return at_centre
            with np.errstate(invalid="ignore"):
                return grids.low + self.level * (grids.high - grids.low)

        if self.maps:
            grids.fill()
        else:
            grids.survey(middle * self.mirror)
            grids.follow(level, middle * self.mirror)

        low, high, levels = (
            np.where(grids.usable, part, np.nan) for part in (grids.low, grids.high, level())
        )
        flat = high - low <= 8 * precision * np.maximum(abs(low), abs(high))
        status = np.select(
            [~usable, ~grids.usable, flat], [Reason.PARALLEL, Reason.NOT_FINITE, Reason.SILENT]
        )
        iso, attenuation = np.full((2, len(usable), 4), np.nan)
        good = np.flatnonzero(status == Reason.MEASURED)
        slices = (grids.values[good, :, -1] - low[good, None]) / (high - low)[good, None]
        attenuation[good] = parabola(axis(self.points), slices.T).T
        for plane in good:
            line = self._contour(grids.values[plane], levels[plane])
            if isinstance(line, Reason):
                status[plane] = line
            else:
                iso[plane] = parabola(line[:, 1], line[:, 0])
        maps = np.where(grids.usable[:, None, None], grids.values, np.nan) if self.maps else None
        return {
            "contour": iso[:, :3],
            "iso_error": iso[:, 3],
            "attenuation": -attenuation[:, 2],
            "attenuation_error": attenuation[:, 3],
            "low": low,
            "high": high,
            "level": levels,
            "status": status.astype(np.uint8),
            "evaluations": grids.evaluations,
            **({} if maps is None else {"maps": maps.astype(np.float32)}),
        }

    def _contour(self, values: ndarray, level: float) -> ndarray | Reason:
        """The (x, y) vertices of the marching-squares contour, or why there is none to fit."""
        ticks, upper = axis(self.points), values[self.points // 2 :]
        values = np.concatenate([upper[::-1], upper]) if self.mirror else values
        tracer = contour_generator(ticks, ticks, values, corner_mask=False, line_type=LineType.Separate)
        lines = [np.asarray(line) for line in tracer.lines(level)]
        if self.level == "centre":
            near = [(np.hypot(*line.T).min(), i) for i, line in enumerate(lines)]
            distance, nearest = min(near, default=(math.inf, 0))
            lines = [lines[nearest]] if distance <= 1.5 * (ticks[1] - ticks[0]) else []
        elif self.outermost and len(lines) > 1 and upper[0, -1] > level:
            lines = [max(lines, key=lambda line: line[1:, 0][np.diff(line[:, 1] > 0)].max(initial=-math.inf))]
        if len(lines) != 1:
            return Reason.SPLIT if lines else Reason.NO_CONTOUR
        (line,) = lines
        if np.diff(line[:, 1] > 0).sum() != 1 or np.ptp(line[:, 1]) < 2 * (ticks[1] - ticks[0]):
            return Reason.NOT_ACROSS
        return line


def parabola(t: ndarray, values: ndarray) -> ndarray:
    """Least squares c0, c1, c2 of c0 + c1 t + c2 t^2, then the RMS residual, for each column of `values`."""
    powers = np.vander(t, 3, increasing=True)
    fit = np.linalg.solve(powers.T @ powers, powers.T @ values)
    return np.concatenate([fit, np.sqrt(np.mean((powers @ fit - values) ** 2, axis=0, keepdims=True))])
