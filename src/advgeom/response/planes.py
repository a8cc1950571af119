"""Curvature in planes through a neuron's preferred stimulus (Paiton et al. 2020, Figures 2 and 3)."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count
from advgeom.models.borrowing import Model
from advgeom.response.fits import Fitting
from advgeom.response.grid import EXTENT
from advgeom.response.open_response import OpenResponse, open_response
from advgeom.response.results import Curvature, concatenated
from advgeom.runtime.runner import Job
from advgeom.threat.norms import unit_length

MIN_ANGLE = 15  # degrees between a neuron and those that it is compared with, as in the paper
MAX_MAP_VALUES = 1 << 27  # responses in all maps together, which take 512 MB
MAX_PLANES = 1 << 22  # in a population; more are taken for a mistake, as they would run for days
CHUNK_VALUES = 1 << 23  # values in one axis of all the planes that are in memory at once
RANDOM = -1  # in `Curvature.partners`: the plane's second axis is noise


def curvature(
    response: Model,
    units: Any,
    preferred: Any,
    other: Any,
    scale: float = 1.0,
    *,
    centre: Any = None,
    level: float | str = 0.5,
    mirror: bool = True,
    outermost: bool = False,
    points: int = 30,
    maps: bool = False,
    batch_size: int | None = None,
    seed: int = 0,
) -> Curvature:
    """Measure how the contours of neuron units[i] bend in the plane of preferred[i] and other[i].

    The plane's axes are `preferred` and `other` after a Gram-Schmidt step, both of length one. Stimuli
    are centre + scale * (x, y) on a grid over [-2, 2]. The iso-response curvature is c2 of the
    least-squares fit x = c0 + c1 y + c2 y^2 to a contour. The attenuation is -c2 of the same fit to the
    response along x = 2, as a share of the plane's range. The defaults follow the code of Paiton et al.
    (2020), except that curvature is in plane units (7.25 times their grid units) and that a split contour
    gives NaN. A contour that closes around the centre, as a phase-invariant cell's does, is fitted with a
    conic, and a circle of radius r gives -1 / (2 r).

    Parameters
    ----------
    response
        A module, function or `Classifier` that maps (n, ...) stimuli to (n, neurons). It needs no
        gradient. A function is given NumPy arrays if `preferred` is one.
    units
        The neuron that is measured in each plane.
    preferred, other
        The two stimuli that span each plane, as (planes, ...).
    scale
        The length of a plane's unit.
    centre
        One stimulus, or one per plane, such as a real input. The default is the origin.
    level
        The contour's share of the plane's range, or "centre" for the contour through the centre.
    mirror
        Fit the half of the contour on the side of `other`, together with its mirror image.
    outermost
        Of a split contour, fit the piece beyond which the response stays high along the first axis.
    points
        The even number of grid points along each side.
    maps
        Measure and return the whole grid. Otherwise only the points that the fits need are measured.
    batch_size
        Stimuli per pass. By default it follows from their size.
    seed
        Seeds any random numbers that the response function draws.

    Returns
    -------
    Curvature
        One row per plane. Where no contour can be fitted, the curvature is NaN with a reason.

    Raises
    ------
    AdvgeomError
        If an argument is invalid, the function fails on the stimuli, or the maps would be too large.

    Examples
    --------
    >>> x, y = torch.eye(2)[:, None]
    >>> round(curvature(lambda s: s[:, 0] - 0.25 * s[:, 1] ** 2, [0], x, y).iso.item(), 2)
    0.25
    """
    fitting = Fitting(scale=scale, level=level, mirror=mirror, outermost=outermost, points=points, maps=maps)
    with open_response(response, preferred, "preferred", batch_size, seed) as (opened, first):
        chosen = opened.as_units(units, len(first))
        second = opened.as_stimuli(other, "other", len(first))
        centres = opened.as_centres(centre, len(first))
        planes = _Planes(
            units=chosen,
            vectors=lambda rows: (first[rows], second[rows], centres[rows]),
            key=(first, second, centres),
        )
        fields = _measure(opened, planes, fitting)
    return Curvature(units=chosen, **fields, settings=_settings(fitting, centre, seed))


def population_curvature(
    response: Model,
    units: Any,
    preferred: Any,
    scale: float = 1.0,
    *,
    others: Any = None,
    planes: int = 300,
    centre: Any = None,
    batch_size: int | None = None,
    seed: int = 0,
    **fit: Any,
) -> Curvature:
    """Measure each neuron's `curvature` in many comparison planes and as many random ones.

    A comparison plane's second axis is drawn without replacement from those of `others` that lie at least
    15 degrees off the first, so a small layer gives fewer planes. A random plane's is Gaussian noise.
    Paiton et al. (2020) made theirs mutually orthogonal, which limits their number.

    Parameters
    ----------
    response, scale, batch_size
        As for `curvature`.
    units, preferred
        The neurons, and each one's preferred stimulus.
    others
        The stimuli from which comparison planes are drawn. The default is `preferred`.
    planes
        How many planes of each kind a neuron gets.
    centre
        One stimulus, or one per neuron. The default is the origin.
    seed
        Decides the second axes.
    **fit
        The options `level`, `mirror`, `outermost`, `points` and `maps` of `curvature`.

    Returns
    -------
    Curvature
        One row per plane. Its `partners` and `kinds()` tell the two kinds apart.

    Raises
    ------
    AdvgeomError
        As for `curvature`, or if there would be over four million planes.
    """
    fitting = Fitting(scale=scale, **fit)
    require_count("planes", planes)
    with open_response(response, preferred, "preferred", batch_size, seed) as (opened, first):
        chosen = opened.as_units(units, len(first))
        centres = opened.as_centres(centre, len(first))
        if 2 * planes * len(first) > MAX_PLANES:
            raise AdvgeomError(f"{2 * planes * len(first)} planes are over {MAX_PLANES}. Ask for fewer.")
        pool = unit_length(opened.flatten(first if others is None else opened.as_stimuli(others, "others")))
        generator = torch.Generator().manual_seed(int(seed))
        owners, partners = _draw_partners(unit_length(opened.flatten(first)), pool, planes, generator)
        noise = _ChunkedNoise(generator, pool.shape[1])

        def vectors(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            picks = partners[rows]
            second = noise.draw(rows, len(picks)).to(pool)
            second[picks != RANDOM] = pool[picks[picks != RANDOM]]
            return first[owners[rows]], second, centres[owners[rows]]

        key = (first, pool, centres, partners, seed)
        fields = _measure(opened, _Planes(units=chosen[owners], vectors=vectors, key=key), fitting)
    settings = _settings(fitting, centre, seed) | {"planes": planes}
    return Curvature(units=chosen[owners], partners=partners, **fields, settings=settings)


def axes(preferred: Tensor, other: Tensor, device: torch.device | str = "cpu") -> Tensor:
    """Return each plane's orthonormal axes as (planes, 2, features), or zeros if its vectors span none.

    They are computed in float64 on `device`, or on the CPU if that device is MPS, which has no float64.
    """
    device = "cpu" if torch.device(device).type == "mps" else device
    first, second = (unit_length(vectors.flatten(1).to(device).double()) for vectors in (preferred, other))
    second = second - first * (first * second).sum(1, keepdim=True)
    rounding = max(torch.finfo(vectors.dtype).eps for vectors in (preferred, other))
    spanning = first.any(1) & (second.norm(dim=1) > math.sqrt(rounding))
    return torch.stack([first, unit_length(second)], 1) * spanning[:, None, None]


def fit_planes(
    respond: Callable[[Tensor, Tensor], Tensor],
    centres: Tensor,
    frames: Tensor,
    fitting: Fitting,
    batch_size: int,
    precision: float,
) -> dict[str, Tensor]:
    """Fit the planes centres[i] + (x, y) @ frames[i], and return the per-plane fields of a `Curvature`.

    `respond` takes flat stimuli and the index of each one's plane, and returns one response for each.
    """

    def measure(plane: ndarray, x: ndarray, y: ndarray) -> ndarray:
        responses = np.empty(len(plane))
        for start in range(0, len(plane), batch_size):
            rows = slice(start, start + batch_size)
            index = torch.tensor(plane[rows], device=frames.device)
            along, across = (torch.tensor(part[rows, None]).to(frames) for part in (x, y))
            stimuli = centres[index].addcmul_(frames[index, 0], along).addcmul_(frames[index, 1], across)
            responses[rows] = respond(stimuli, index).cpu().numpy()
        return responses

    spanning = frames.flatten(1).any(1).cpu().numpy()
    return {name: torch.tensor(field) for name, field in fitting.run(measure, spanning, precision).items()}


@dataclass(frozen=True, kw_only=True)
class _Planes:
    """Planes whose vectors are made on demand, since all of them together may not fit in memory."""

    units: Tensor
    vectors: Callable[[slice], tuple[Tensor, Tensor, Tensor]]  # preferred, other and centre for one chunk
    key: tuple[Any, ...]  # everything that `vectors` depends on


class _ChunkedNoise:
    """One stream of Gaussian rows, from which chunks of equal size can be drawn in any order and again.

    A resumed run replays chunks before it computes the rest, and a worker skips those of other workers.
    """

    def __init__(self, generator: torch.Generator, features: int) -> None:
        self.generator = generator
        self.features = features
        self.states = {0: generator.get_state()}  # the generator's state before each row that starts a chunk

    def draw(self, chunk: slice, count: int) -> Tensor:
        """Return the `count` rows of a chunk. Only the last chunk has fewer than its slice covers."""
        size = chunk.stop - chunk.start
        for skipped in range(max(self.states), chunk.start, size):
            self._draw_from(skipped, size)
        return self._draw_from(chunk.start, count)

    def _draw_from(self, start: int, count: int) -> Tensor:
        self.generator.set_state(self.states[start])
        noise = torch.randn(count, self.features, generator=self.generator)
        self.states[start + count] = self.generator.get_state()
        return noise


def _draw_partners(preferred: Tensor, pool: Tensor, planes: int, generator: torch.Generator) -> Tensor:
    """Return two rows: each plane's index in `preferred`, and its second axis in `pool` or else `RANDOM`."""
    pairs = [torch.empty(2, 0, dtype=torch.long)]
    for row, vector in enumerate(preferred):
        apart = ((pool @ vector).abs() < math.cos(math.radians(MIN_ANGLE))) & pool.any(1)
        allowed = apart.cpu().nonzero()[:, 0]
        compared = allowed[torch.randperm(len(allowed), generator=generator)[:planes]]
        partners = torch.cat([compared, torch.full((planes,), RANDOM)])
        pairs.append(torch.stack([torch.full_like(partners, row), partners]))
    return torch.cat(pairs, 1)


def _measure(response: OpenResponse, planes: _Planes, fitting: Fitting) -> dict[str, Any]:
    """Fit the planes chunk by chunk, and return the per-plane fields of a `Curvature`."""
    if fitting.maps and len(planes.units) * fitting.points**2 > MAX_MAP_VALUES:
        raise AdvgeomError(
            f"Maps of {len(planes.units)} planes would take over {4 * MAX_MAP_VALUES // 2**20} MB. "
            "Ask for maps of fewer planes."
        )

    def centres_and_frames(rows: slice) -> tuple[Tensor, Tensor]:
        preferred, other, centres = planes.vectors(rows)
        return centres, (axes(preferred, other, response.device) * fitting.scale).to(centres)

    def fit(rows: slice) -> dict[str, Tensor]:
        units = planes.units[rows].to(response.device)
        return fit_planes(
            lambda stimuli, plane: response.values(stimuli, units[plane]),
            *centres_and_frames(rows),
            fitting,
            response.batch_size,
            response.precision,
        )

    def replay(rows: slice, fields: dict[str, Tensor]) -> Tensor:
        centres, frames = centres_and_frames(rows)
        coordinates = _landmarks(fields["contour"]).to(frames)
        stimuli = centres[:, None] + coordinates @ frames
        return response.values(stimuli.flatten(0, 1), planes.units[rows].repeat_interleave(stimuli.shape[1]))

    job = Job(
        title="Fitting planes",
        parts=fitting.chunks(len(planes.units), CHUNK_VALUES // response.shape.numel()),
        compute=fit,
        key=lambda: (response.fingerprint, planes.units, planes.key, fitting),
        replay=replay,
    )
    return concatenated(response.runner.map(job))


def _landmarks(contour: Tensor) -> Tensor:
    """Return (planes, 3, 2) coordinates on which the fits rest: the contour at y = 0 and 1, and a corner."""
    contour = contour.nan_to_num(0)
    x = torch.stack([contour[:, 0], contour.sum(1), torch.full_like(contour[:, 0], EXTENT)], 1)
    y = contour.new_tensor([0, 1, EXTENT]).expand_as(x)
    return torch.stack([x.clamp(-EXTENT, EXTENT), y], 2)


def _settings(fitting: Fitting, centre: Any, seed: int) -> dict[str, Any]:
    return {**asdict(fitting), "scale": float(fitting.scale), "centred": centre is not None, "seed": seed}
