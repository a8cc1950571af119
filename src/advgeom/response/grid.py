"""Measuring only those points of each plane's grid that its fits depend on.

They are the last column, the extremes that set the level, and the corners of the cells that the contour
passes through. The fits then equal those of the full grid, unless an extreme or a separate piece of the
contour hides between the coarse probes. All planes advance together, so that the model sees large batches.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy import ndarray
from scipy.ndimage import maximum_filter

Measure = Callable[[ndarray, ndarray, ndarray], ndarray]  # (plane, x, y) -> response
EXTENT = 2.0  # a grid covers [-2, 2] along both axes, as in the paper
COARSE_PROBES = 5  # along a side: enough to see that a response simply grows along x, as most do
FINE_PROBES = 9  # along a side of any other plane
DIP = 1e-4  # of a plane's range: a response that falls by more than this along x does not simply grow
CLIMBS = 3  # local peaks from which the extremes of such an uneven plane are sought
PEAK_MARGIN = 0.25  # of a plane's range: a peak further below the highest is unlikely to overtake it
# A point and its eight neighbours. The point comes first, so that it wins a tie.
NEIGHBOURS = np.array([(0, 0), *((i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)])


def grid_coordinates(points: int) -> ndarray:
    """Return the coordinates of a grid's columns, which are also those of its rows."""
    return np.linspace(-EXTENT, EXTENT, points)


class Grids:
    """The responses in some planes, as far as they have been measured.

    Attributes
    ----------
    values
        The responses, indexed [plane, y, x], with NaN where they were not measured.
    usable
        Whether each plane has two axes, and has given only finite responses.
    low, high
        Each plane's extremes so far.
    evaluations
        How many stimuli each plane has cost.
    """

    def __init__(self, measure: Measure, usable: ndarray, points: int) -> None:
        self.measure = measure
        self.points = points
        self.usable = usable.copy()
        self.values = np.full((len(usable), points, points), np.nan)
        self.low = np.full(len(usable), np.inf)
        self.high = np.full(len(usable), -np.inf)
        self.evaluations = np.zeros(len(usable), np.int64)

    def measure_all(self) -> None:
        """Measure every point of every plane."""
        self._visit_lattice(np.arange(self.points), np.arange(self.points))

    def measure_centres(self) -> ndarray:
        """Return the response at each plane's centre, and measure the four grid points around it."""
        responses = np.full(len(self.usable), np.nan)
        planes = np.flatnonzero(self.usable)
        responses[planes] = self.measure(planes, np.zeros(len(planes)), np.zeros(len(planes)))
        self.evaluations += self.usable
        self.usable &= np.isfinite(responses)
        middle = np.array([self.points // 2 - 1, self.points // 2])
        self._visit_lattice(middle, middle)
        return responses

    def find_extremes(self, first_row: int) -> None:
        """Measure the last column, and find each plane's extremes. Most probes lie from `first_row` on.

        A plane whose response does not simply grow along x is probed more finely, and most of all along
        its edges, which small pieces of contour tend to touch.
        """
        every = np.arange(self.points)
        coarse = self._spread(COARSE_PROBES)
        rows = coarse[(coarse == 0) | (coarse >= first_row)]
        self._visit_lattice(rows, coarse)
        self._visit_lattice(every, every[-1:])

        probes = self.values[:, rows][:, :, coarse]
        span = self.high - self.low
        uneven = (np.diff(probes).min((1, 2)) < -DIP * span) | (span == 0)
        planes = np.flatnonzero(uneven)
        fine = self._spread(FINE_PROBES)
        self._visit_lattice(fine, fine, planes)
        self._visit_lattice(every[[first_row, -1]], every[::2], planes)
        self._visit_lattice(every[first_row::2], every[:1], planes)

        # A rectified neuron rests at its minimum all along the first column, so there is no need to descend.
        resting = (probes[:, :, 0] == self.low[:, None]).all(1)
        self._climb(1, self._peaks(1, np.where(uneven, CLIMBS, 1)))
        self._climb(-1, self._peaks(-1, np.where(uneven, CLIMBS, ~resting)))

    def follow_contours(self, levels: Callable[[], ndarray], first_row: int) -> None:
        """Measure the corners of each cell, from `first_row` on, that a contour is seen to cross.

        That reveals the next cells, so the measurements spread along the contour. Where they stall, they go
        on between two points of a row that lie on opposite sides of it. `levels` is asked anew in each round,
        since a new extreme moves the level.
        """
        active = np.flatnonzero(self.usable)
        while len(active):
            heights = self.values[active, first_row:] - levels()[active, None, None]
            crossed = _cells_touching(heights > 0) & _cells_touching(heights <= 0)
            wanted = _corners_of(crossed) & np.isnan(heights)
            stalled = np.flatnonzero(~wanted.any((1, 2)))
            plane, row, column = _first_hidden_crossing(heights[stalled])
            wanted[stalled[plane], row, column] = True
            plane, row, column = wanted.nonzero()
            self._visit(active[plane], row + first_row, column)
            active = active[wanted.any((1, 2)) & self.usable[active]]

    def _spread(self, count: int) -> ndarray:
        """Return `count` evenly spread indices of rows or columns, including the first and the last."""
        return np.linspace(0.5, self.points - 0.5, count).astype(int)

    def _visit(self, plane: ndarray, row: ndarray, column: ndarray) -> None:
        """Measure those of the points that are new. A response that is not finite spoils its plane."""
        index = np.unique(np.ravel_multi_index((plane, row, column), self.values.shape))
        index = index[np.isnan(self.values.flat[index]) & self.usable[index // self.points**2]]
        plane, row, column = np.unravel_index(index, self.values.shape)
        ticks = grid_coordinates(self.points)
        responses = self.measure(plane, ticks[column], ticks[row])
        finite = np.isfinite(responses)
        self.usable[plane[~finite]] = False
        responses = np.where(finite, responses, 0)
        self.values.flat[index] = responses
        np.minimum.at(self.low, plane, responses)
        np.maximum.at(self.high, plane, responses)
        np.add.at(self.evaluations, plane, 1)

    def _visit_lattice(self, rows: ndarray, columns: ndarray, planes: ndarray | None = None) -> None:
        """Measure every combination of these rows and columns, in some planes or in all."""
        planes = np.arange(len(self.values)) if planes is None else planes
        self._visit(*(part.ravel() for part in np.meshgrid(planes, rows, columns)))

    def _peaks(self, sign: int, counts: ndarray) -> ndarray:
        """Return (plane, row, column) of the best peaks of sign * response, up to `counts` per plane."""
        planes = np.flatnonzero(self.usable)
        heights = np.nan_to_num(sign * self.values[planes], nan=-np.inf)
        window = 2 * math.ceil(self.points / (FINE_PROBES - 1)) + 1  # it reaches the neighbouring probes
        peaks = np.where(heights == maximum_filter(heights, (1, window, window)), heights, -np.inf)
        peaks = peaks.reshape(len(planes), self.points**2)
        least_height = peaks.max(1) - PEAK_MARGIN * (self.high - self.low)[planes]
        found = []
        for rank in range(CLIMBS):
            best = peaks.max(1)
            row, column = np.divmod(peaks.argmax(1), self.points)
            wanted = (best >= least_height) & (rank < counts[planes])
            found.append(np.stack([planes, row, column], 1)[wanted])
            peaks[peaks == best[:, None]] = -np.inf  # a plateau is one peak
        return np.concatenate(found)

    def _climb(self, sign: int, positions: ndarray) -> None:
        """From each (plane, row, column), step to the neighbour of highest sign * response, up to a peak."""
        while len(positions):
            row, column = (positions[:, None, 1:] + NEIGHBOURS).clip(0, self.points - 1).transpose(2, 0, 1)
            plane = np.broadcast_to(positions[:, :1], row.shape)
            self._visit(plane, row, column)
            best = (sign * self.values[plane, row, column]).argmax(1)
            moving = np.flatnonzero((best > 0) & self.usable[positions[:, 0]])
            positions = np.stack([plane, row, column], 2)[moving, best[moving]]


def _cells_touching(points: ndarray) -> ndarray:
    """Mark the cells that have any of the marked points as a corner."""
    rows = points[:, 1:] | points[:, :-1]
    return rows[:, :, 1:] | rows[:, :, :-1]


def _corners_of(cells: ndarray) -> ndarray:
    """Mark the points that are a corner of any of the marked cells."""
    return _cells_touching(np.pad(cells, ((0, 0), (1, 1), (1, 1))))


def _first_hidden_crossing(heights: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Find each plane's first unmeasured stretch of a row whose two ends differ in sign.

    The result is the plane, row and column at which linear interpolation puts the zero.
    """
    plane, row, column = (~np.isnan(heights)).nonzero()
    known = heights[plane, row, column]
    same_row = (np.diff(plane) == 0) & (np.diff(row) == 0)
    gaps = np.flatnonzero(same_row & (np.diff(column) > 1) & np.diff(known > 0))
    left = gaps[np.unique(plane[gaps], return_index=True)[1]]
    width = column[left + 1] - column[left]
    offset = np.rint(width * known[left] / (known[left] - known[left + 1])).astype(int)
    return plane[left], row[left], column[left] + offset.clip(1, width - 1)
