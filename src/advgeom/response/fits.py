"""The second-order fits of Paiton et al. (2020) to a plane's contour and to its last column."""

import math
from dataclasses import dataclass

import numpy as np
from contourpy import LineType, contour_generator
from numpy import ndarray

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count, require_positive
from advgeom.response.grid import Grids, Measure, grid_coordinates
from advgeom.response.results import Reason

LEAST_POINTS = 6  # along a grid's side, so that each half of a contour has enough vertices for a parabola
MAX_POINTS = 1024  # along a grid's side, at which one plane fills a chunk
CHUNK_POINTS = 1 << 20  # grid points in memory at once
SHARED_CHUNKS = 8  # a job is divided into about this many chunks, for workers to share and runs to resume ...
SHARED_PLANES = 128  # ... but none of fewer planes than this, which would not fill the model's batches
CHUNK_MULTIPLE = 16  # planes; torch draws normal numbers 16 at a time, so such chunks all get the same noise
ROUNDING_UNITS = 8  # a response that varies by no more machine epsilons than this is constant
# Grid cells, just over a diagonal: a contour that comes this near passes through the centre.
NEAR_CENTRE = 1.5
LEAST_SPAN = 2  # grid cells along y that a contour must cover to show a bend
# Of a plane's range. The middle contour of x^2 + y^2 just touches the border, and must count as closed.
TOUCHING = 0.02
LEAST_CONIC_VERTICES = 8  # for the five coefficients of a closed contour's fit


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """How planes are sampled and fitted. `curvature` describes the options.

    With `contour_only`, nothing but the contour through the centre is measured, so attenuations are NaN.
    """

    scale: float = 1.0
    level: float | str = 0.5
    mirror: bool = True
    outermost: bool = False
    points: int = 30
    maps: bool = False
    contour_only: bool = False

    def __post_init__(self) -> None:
        require_positive("scale", self.scale)
        require_count("points", self.points, LEAST_POINTS)
        if self.points > MAX_POINTS or self.points % 2:
            raise AdvgeomError(f"points is {self.points}, but must be even and at most {MAX_POINTS}.")
        is_share = isinstance(self.level, float | np.floating) and 0 < self.level < 1
        if not is_share and self.level != "centre":
            raise AdvgeomError(f'level is {self.level!r}, but must lie between 0 and 1, or be "centre".')

    def chunks(self, planes: int, most: int) -> list[slice]:
        """Divide planes into chunks of at most `most`. Even no planes make one, which gives empty fields."""
        shared = max(SHARED_PLANES, CHUNK_MULTIPLE * math.ceil(planes / (SHARED_CHUNKS * CHUNK_MULTIPLE)))
        size = max(1, min(most, CHUNK_POINTS // self.points**2, shared))
        return [slice(start, start + size) for start in range(0, max(planes, 1), size)]

    def run(self, measure: Measure, spanning: ndarray, precision: float) -> dict[str, ndarray]:
        """Measure and fit some planes, and return the per-plane fields of a `Curvature`.

        `spanning` marks the planes whose two axes are not parallel, and `precision` is the machine epsilon
        of the responses.
        """
        grids, level = self._sample(measure, spanning)
        low, high, level = (np.where(grids.usable, part, np.nan) for part in (grids.low, grids.high, level))
        constant = high - low <= ROUNDING_UNITS * precision * np.maximum(abs(low), abs(high))
        status = np.select(
            [~spanning, ~grids.usable, constant], [Reason.PARALLEL, Reason.NOT_FINITE, Reason.SILENT]
        )
        contour_fits, column_fits = np.full((2, len(spanning), 4), np.nan)
        varying = np.flatnonzero(status == Reason.MEASURED)
        last_columns = (grids.values[varying, :, -1] - low[varying, None]) / (high - low)[varying, None]
        column_fits[varying] = fit_parabolas(grid_coordinates(self.points), last_columns.T).T
        for plane in varying:
            fit = self._fit_contour(grids.values[plane], level[plane], high[plane] - low[plane])
            if isinstance(fit, Reason):
                status[plane] = fit
            else:
                contour_fits[plane] = fit
        fields = {
            "contour": contour_fits[:, :3],
            "iso_error": contour_fits[:, 3],
            "attenuation": -column_fits[:, 2],
            "attenuation_error": column_fits[:, 3],
            "low": low,
            "high": high,
            "level": level,
            "status": status.astype(np.uint8),
            "evaluations": grids.evaluations,
        }
        if self.maps:
            fields["maps"] = np.where(grids.usable[:, None, None], grids.values, np.nan).astype(np.float32)
        return fields

    def _sample(self, measure: Measure, spanning: ndarray) -> tuple[Grids, ndarray]:
        """Measure the grid points that the fits need, and return them with each plane's contour level."""
        grids = Grids(measure, spanning, self.points)
        at_centre = grids.measure_centres() if self.level == "centre" else None

        def levels() -> ndarray:
            if at_centre is not None:
                return at_centre
            with np.errstate(invalid="ignore"):  # the range of an unusable plane is infinite
                return grids.low + float(self.level) * (grids.high - grids.low)

        if self.maps:
            grids.measure_all()
        else:
            first_row = self.points // 2 if self.mirror else 0
            if not self.contour_only:
                grids.find_extremes(first_row)
            grids.follow_contours(levels, first_row)
        return grids, levels()

    def _fit_contour(self, values: ndarray, level: float, span: float) -> ndarray | Reason:
        """Return c0, c1, c2 and the error for one plane's marching-squares contour, or why there are none."""
        ticks = grid_coordinates(self.points)
        cell = ticks[1] - ticks[0]
        upper_half = values[self.points // 2 :]
        if self.mirror:
            values = np.concatenate([upper_half[::-1], upper_half])
        tracer = contour_generator(ticks, ticks, values, corner_mask=False, line_type=LineType.Separate)
        pieces = [np.asarray(piece) for piece in tracer.lines(level)]
        if self.level == "centre":
            near = [piece for piece in pieces if _distance_to_centre(piece) <= NEAR_CENTRE * cell]
            pieces = sorted(near, key=_distance_to_centre)[:1]
        elif _surrounds_centre(values, level - TOUCHING * span, level):
            closed = fit_closed(np.concatenate([np.empty((0, 2)), *pieces]))
            if closed[3] < cell:
                return closed
        if self.level != "centre" and self.outermost and len(pieces) > 1 and upper_half[0, -1] > level:
            pieces = [max(pieces, key=lambda piece: _axis_crossings(piece).max(initial=-math.inf))]
        if len(pieces) != 1:
            return Reason.SPLIT if pieces else Reason.NO_CONTOUR
        (contour,) = pieces
        if len(_axis_crossings(contour)) != 1 or np.ptp(contour[:, 1]) < LEAST_SPAN * cell:
            return Reason.NOT_ACROSS
        return fit_parabolas(contour[:, 1], contour[:, 0])


def fit_closed(vertices: ndarray) -> ndarray:
    """Fit a conic to the half of a closed contour that faces along x, and return what `fit_parabolas` does.

    With u = x - x0 for the place x0 where the contour crosses the first axis, the conic is
    u = a + b y + c y^2 + d u^2 + e u y. The result is the parabola that touches it there with the same
    curvature, so a circle of radius r gives c2 = -1 / (2 r). The error is infinite if there is no such half.
    """
    x, y = vertices[vertices[:, 0] > 0].T
    if len(x) < LEAST_CONIC_VERTICES:
        return np.full(4, math.inf)
    crossing = x[abs(y).argmin()]
    u = x - crossing
    terms = np.stack([np.ones_like(y), y, y**2, u**2, u * y], 1)
    a, b, c, d, e = coefficients = np.linalg.lstsq(terms, u, rcond=None)[0]
    distances = (terms @ coefficients - u) / np.hypot(2 * d * u + e * y - 1, b + 2 * c * y + e * u)
    return np.array([crossing + a, b, c + d * b**2 + e * b, np.sqrt(np.mean(distances**2))])


def fit_parabolas(t: ndarray, values: ndarray) -> ndarray:
    """Fit c0 + c1 t + c2 t^2 to each column of `values`, and return c0, c1, c2 and the RMS residual."""
    powers = np.vander(t, 3, increasing=True)
    coefficients = np.linalg.solve(powers.T @ powers, powers.T @ values)
    residuals = powers @ coefficients - values
    return np.concatenate([coefficients, np.sqrt(np.mean(residuals**2, axis=0, keepdims=True))])


def _surrounds_centre(values: ndarray, floor: float, level: float) -> bool:
    """Tell whether the response is below `level` at the centre, and above `floor` all along the border.

    A value that was not measured is NaN, and counts against neither.
    """
    middle = len(values) // 2
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    return not values[middle, middle] > level and not (border < floor).any()


def _distance_to_centre(vertices: ndarray) -> float:
    return np.hypot(*vertices.T).min()


def _axis_crossings(vertices: ndarray) -> ndarray:
    """Return the x at each place where a piece of contour crosses the first axis."""
    return vertices[1:, 0][np.diff(vertices[:, 1] > 0)]
