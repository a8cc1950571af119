"""Matching a tensor that comes from outside torch with the one that left, as before a JPEG codec.

Nothing can be seen of what happens outside. So a new tensor counts as the purified version of one that
left if it has as many values and is correlated with it, in the same layout or with its channels moved.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

USUAL_SCALES = (1, 255, 1 / 255)
SIGNIFICANCE = 4  # standard errors of a correlation, which unrelated values hardly ever reach
CLEAR_CORRELATION = 0.9  # enough even among few values
AFFINE_CORRELATION = 0.99  # from here on the trip is close to affine, and its measured scale is accurate
AFFINE_TOLERANCE = 1.1  # the factor within which an accurate scale is taken for a usual one
FILTER_TOLERANCE = 8  # the same for a filter, which may remove most of the contrast
ORDER_BONUS = 0.02  # of correlation for the next row in line, so that nearly equal rows keep their order


@dataclass
class _Departure:
    """A tensor that left torch, and how many of its values have come back."""

    tensor: Tensor
    cut: str
    returned: int = 0
    divisions: dict[int, tuple[tuple[Tensor, ...], Tensor]] = field(default_factory=dict)

    def parts(self, size: int) -> tuple[tuple[Tensor, ...], Tensor]:
        """Divide the tensor into parts of `size` values. Return them with their graph, and standardised."""
        if size not in self.divisions:
            rows = self.tensor.reshape(-1, size)
            self.divisions[size] = rows.unbind(), _standardised(rows.detach())
        return self.divisions[size]


class _Match(NamedTuple):
    """A possible source of a new tensor: one part of a departure, and the axis that was moved."""

    score: float
    correlation: float
    departure: _Departure
    part: int
    axes: tuple[int, int]


class RoundTrips:
    """The tensors that have left torch in one pass."""

    def __init__(self) -> None:
        self.departures: list[_Departure] = []
        self.round_start = 0  # the first of the departures that have followed each other without an arrival
        self.arrived = False

    def leave(self, tensor: Tensor, cut: str) -> None:
        """Remember a tensor, with its graph, whose values are about to leave."""
        if tensor.numel() < 2:
            return
        if self.arrived:
            self.round_start = len(self.departures)
            self.arrived = False
        self.departures.append(_Departure(tensor.clone(), cut))

    def guide(self, arrival: Tensor) -> tuple[Tensor, str] | None:
        """Return the source of `arrival` in its layout and scale and the cut's name, or None if unknown."""
        size = arrival.numel()
        best = self._best_match(arrival) if size > 1 else None
        if best is None or best.correlation < min(CLEAR_CORRELATION, SIGNIFICANCE / math.sqrt(size)):
            return None
        self.arrived = True
        best.departure.returned = (best.part + 1) * size
        source = best.departure.parts(size)[0][best.part]
        source = source.reshape(arrival.movedim(*best.axes).shape).movedim(*best.axes[::-1])
        return source * _scale(source, arrival, best.correlation), best.departure.cut

    def _best_match(self, arrival: Tensor) -> _Match | None:
        """Try the next departure in line and the latest one, and all others only if neither clearly fits."""
        candidates = list(self._candidates(arrival.numel()))
        if not candidates:
            return None
        matches = [*_matches(candidates[0], arrival, ORDER_BONUS)]
        for others in (candidates[1:][-1:], candidates[1:-1]):
            matches += [match for other in others for match in _matches(other, arrival, 0)]
            if max(match.correlation for match in matches) > CLEAR_CORRELATION:
                break
        return max(matches, key=lambda match: match.score)

    def _candidates(self, size: int) -> Iterator[_Departure]:
        """Yield the departures that have `size` values when stacked, as a whole, per row or per channel."""
        latest = self.departures[-1]
        count, rest = divmod(size, latest.tensor.numel())
        if count > 1 and not rest:
            alike = [other.tensor for other in self.departures if other.tensor.shape == latest.tensor.shape]
            if count <= len(alike):
                yield _Departure(torch.stack(alike[-count:]), latest.cut)
        for departure in self.departures[self.round_start :] + self.departures[: self.round_start]:
            shape = departure.tensor.shape
            waiting = departure.returned < shape.numel() or departure is latest
            if waiting and size in (shape.numel(), shape[1:].numel(), shape[-2:].numel()):
                yield departure


def _matches(departure: _Departure, arrival: Tensor, bonus: float) -> Iterator[_Match]:
    """Yield the part of a departure that is most like `arrival`, for each layout."""
    parts = departure.parts(arrival.numel())[1]
    next_in_line = departure.returned // arrival.numel() % len(parts)
    for axes in [(0, 0), (-1, -3), (-3, -1)] if arrival.ndim > 2 else [(0, 0)]:
        values = _standardised(arrival.movedim(*axes).reshape(1, -1).to(parts.device))[0]
        correlations = (parts @ values).float().nan_to_num(0)
        if not values.any():  # a blank image has no correlation, but it stays blank
            correlations = (~parts.any(1)).float()
        scores = correlations + bonus
        scores[next_in_line] += ORDER_BONUS
        index = int(scores.argmax())
        yield _Match(float(scores[index]), float(correlations[index]), departure, index, axes)


def _standardised(rows: Tensor) -> Tensor:
    shifted = rows.float() - rows[:, :1].float()  # which makes a constant row exactly zero
    return torch.nn.functional.normalize(shifted - shifted.mean(1, keepdim=True))


def _scale(source: Tensor, arrival: Tensor, correlation: float) -> float:
    """Estimate a in `arrival` = a `source` + b. A filter lowers the contrast, but its slope stays 1."""
    before = float(source.detach().float().std())
    after = float(arrival.float().std())
    if not before or not after:
        return 1
    measured = after / before
    usual = min(USUAL_SCALES, key=lambda scale: abs(math.log(measured / scale)))
    tolerance = AFFINE_TOLERANCE if correlation > AFFINE_CORRELATION else FILTER_TOLERANCE
    return usual if 1 / tolerance < measured / usual < tolerance else measured
