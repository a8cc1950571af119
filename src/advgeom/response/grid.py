"""Measuring only those points of each plane's grid that its fits depend on.

They are the last column, the extremes that set the level, and the corners of the cells that the contour
passes through. The fits then equal those of the full grid, unless an extreme or a separate piece of the
contour hides between the coarse probes. All planes advance together, so that the model sees large batches.
"""

from collections.abc import Callable

import numpy as np
from numpy import ndarray
from scipy.ndimage import maximum_filter

Measure = Callable[[ndarray, ndarray, ndarray], ndarray]  # (plane, x, y) -> response
EXTENT = 2.0
PROBES, FINE_PROBES = 5, 9  # a side
CLIMBS = 3
NEIGHBOURS = np.array([(0, 0), *((i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)])


def axis(points: int) -> ndarray:
    """The coordinates of a grid's columns, and of its rows."""
    return np.linspace(-EXTENT, EXTENT, points)


class Grids:
    """The responses in some planes, indexed [plane, y, x], and NaN where they were not measured."""

    def __init__(self, measure: Measure, usable: ndarray, points: int) -> None:
        self.measure, self.points, self.usable = measure, points, usable.copy()
        self.values = np.full((len(usable), points, points), np.nan)
        self.low, self.high = np.full(len(usable), np.inf), np.full(len(usable), -np.inf)
        self.evaluations = np.zeros(len(usable), np.int64)

    def visit(self, plane: ndarray, row: ndarray, column: ndarray) -> None:
        """Measure those of the points that are new. A response that is not finite spoils its plane."""
        index = np.unique(np.ravel_multi_index((plane, row, column), self.values.shape))
        index = index[np.isnan(self.values.flat[index]) & self.usable[index // self.points**2]]
        plane, row, column = np.unravel_index(index, self.values.shape)
        found = self.measure(plane, axis(self.points)[column], axis(self.points)[row])
        self.usable[plane[~np.isfinite(found)]] = False
        self.values.flat[index] = found = np.where(np.isfinite(found), found, 0)
        np.minimum.at(self.low, plane, found)
        np.maximum.at(self.high, plane, found)
        np.add.at(self.evaluations, plane, 1)

    def visit_lattice(self, rows: ndarray, columns: ndarray, planes: ndarray | None = None) -> None:
        planes = np.arange(len(self.values)) if planes is None else planes
        self.visit(*(part.ravel() for part in np.meshgrid(planes, rows, columns)))

    def fill(self) -> None:
        self.visit_lattice(np.arange(self.points), np.arange(self.points))

    def survey(self, first_row: int) -> None:
        """Measure the last column and find each plane's extremes, probing most from `first_row` on.

        A plane whose response does not simply grow along x is probed more finely, and most of all along
        the frame, which small pieces of contour tend to touch.
        """
        every = np.arange(self.points)
        coarse, fine = (np.linspace(0.5, self.points - 0.5, n).astype(int) for n in (PROBES, FINE_PROBES))
        rows = coarse[(coarse == 0) | (coarse >= first_row)]
        self.visit_lattice(rows, coarse)
        self.visit_lattice(every, every[-1:])
        probes, span = self.values[:, rows][:, :, coarse], self.high - self.low
        uneven = (np.diff(probes).min((1, 2)) < -1e-4 * span) | (span == 0)
        planes = np.flatnonzero(uneven)
        self.visit_lattice(fine, fine, planes)
        self.visit_lattice(every[[first_row, -1]], every[::2], planes)
        self.visit_lattice(every[first_row::2], every[:1], planes)
        resting = (probes[:, :, 0] == self.low[:, None]).all(1)  # as a rectified neuron does
        self._climb(1, np.where(uneven, CLIMBS, 1))
        self._climb(-1, np.where(uneven, CLIMBS, ~resting))

    def follow(self, level: Callable[[], ndarray], first_row: int) -> None:
        """Measure every cell from `first_row` on that is crossed by a contour of which there is any sign."""
        active = np.flatnonzero(self.usable)
        while len(active):
            levels = level()[active]
            heights = self.values[active, first_row:] - levels[:, None, None]
            wanted = _corners(_cells(heights > 0) & _cells(heights <= 0)) & np.isnan(heights)
            stalled = np.flatnonzero(~wanted.any((1, 2)))
            plane, row, column = _first_gap(heights[stalled])
            wanted[stalled[plane], row, column] = True
            plane, row, column = wanted.nonzero()
            self.visit(active[plane], row + first_row, column)
            active = active[wanted.any((1, 2)) & self.usable[active]]

    def _climb(self, sign: int, climbs: ndarray) -> None:
        """Steepest ascent of sign * response from the best local peaks, up to `climbs` in each plane."""
        planes = np.flatnonzero(self.usable)
        heights = np.nan_to_num(sign * self.values[planes], nan=-np.inf)
        reach = 2 * -(-self.points // (FINE_PROBES - 1)) + 1
        peaks = np.where(heights == maximum_filter(heights, (1, reach, reach)), heights, -np.inf)
        peaks = peaks.reshape(len(planes), self.points**2)
        worthwhile = peaks.max(1) - (self.high - self.low)[planes] / 4
        starts = []
        for rank in range(CLIMBS):
            best = peaks.max(1)
            row, column = np.divmod(peaks.argmax(1), self.points)
            starts.append(np.stack([planes, row, column], 1)[(best >= worthwhile) & (rank < climbs[planes])])
            peaks[peaks == best[:, None]] = -np.inf  # a plateau is one peak
        at = np.concatenate(starts)
        while len(at):
            row, column = (at[:, None, 1:] + NEIGHBOURS).clip(0, self.points - 1).transpose(2, 0, 1)
            plane = np.broadcast_to(at[:, :1], row.shape)
            self.visit(plane, row, column)
            step = (sign * self.values[plane, row, column]).argmax(1)
            moved = np.flatnonzero((step > 0) & self.usable[at[:, 0]])
            at = np.stack([plane, row, column], 2)[moved, step[moved]]


def _cells(points: ndarray) -> ndarray:
    """The cells with any of `points` as a corner."""
    rows = points[:, 1:] | points[:, :-1]
    return rows[:, :, 1:] | rows[:, :, :-1]


def _corners(cells: ndarray) -> ndarray:
    return _cells(np.pad(cells, ((0, 0), (1, 1), (1, 1))))


def _first_gap(heights: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Per plane, a point in the first unmeasured stretch of a row whose ends lie on either side of zero."""
    plane, row, column = (~np.isnan(heights)).nonzero()
    known = heights[plane, row, column]
    same_row = (np.diff(plane) == 0) & (np.diff(row) == 0)
    gaps = np.flatnonzero(same_row & (np.diff(column) > 1) & np.diff(known > 0))
    left = gaps[np.unique(plane[gaps], return_index=True)[1]]
    width = column[left + 1] - column[left]
    guess = np.rint(width * known[left] / (known[left] - known[left + 1])).astype(int)
    return plane[left], row[left], column[left] + guess.clip(1, width - 1)
