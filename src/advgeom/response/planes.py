"""Curvature in planes through a neuron's preferred stimulus (Paiton et al. 2020, Figures 2 and 3)."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count
from advgeom.models.borrowing import Model
from advgeom.response.fits import Fitting
from advgeom.response.probe import Probe, probing
from advgeom.response.results import Curvature
from advgeom.threat.norms import unit_length

MIN_ANGLE = 15  # degrees between a neuron and those it is compared with
MAX_MAP_VALUES = 1 << 27
MAX_PLANES = 1 << 22
CHUNK_VALUES = 1 << 23  # of one axis of the planes that are in memory at once
Vectors = Callable[[slice], tuple[Tensor, Tensor, Tensor]]  # some planes' preferred, other and centre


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
    """Iso-response and attenuation curvature of neuron units[i] in the plane of preferred[i] and other[i].

    `response` maps (n, ...) stimuli to (n, neurons); it gets NumPy arrays if `preferred` is one. The
    plane's axes are `preferred` and `other` after a Gram-Schmidt step, both of length one. Stimuli are
    centre + scale * (x, y) on a grid of `points` a side over [-2, 2]. `iso` is c2 of the least-squares
    fit x = c0 + c1 y + c2 y^2 to the contour, and `attenuation` is -c2 of the fit to the response along
    x = 2, scaled to the plane's range. The defaults follow the code of Paiton et al. (2020), except that
    `iso` is in plane units (7.25 times their grid units) and that a split contour gives NaN.

    centre: one stimulus, or one per plane, such as a real input. The default is the origin.
    level: the contour's share of the plane's range, or "centre" for the contour through the centre.
    mirror: fit the half of the contour on the side of `other`, and its mirror image.
    outermost: of a split contour, fit the piece beyond which the response stays high along the first axis.
    maps: measure and keep the whole grid. Otherwise only the points that the fits need are measured.
    """
    fitting = Fitting(scale=scale, level=level, mirror=mirror, outermost=outermost, points=points, maps=maps)
    with probing(response, preferred, "preferred", batch_size, seed) as (probe, first):
        chosen, second = probe.units(units, len(first)), probe.stimuli(other, "other", len(first))
        centres = probe.centres(centre, len(first))
        vectors = lambda rows: (first[rows], second[rows], centres[rows])  # noqa: E731
        fields = _measure(probe, chosen, vectors, fitting, first, second, centres)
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
    """`curvature` of each unit in `planes` comparison planes and as many random ones.

    A comparison plane's second axis is drawn without replacement from those of `others` (default:
    `preferred`) that lie at least 15 degrees off the first, so a small layer gives fewer planes. A random
    plane's is Gaussian noise; the authors made theirs mutually orthogonal, which limits their number.
    """
    fitting = Fitting(scale=scale, **fit)
    require_count("planes", planes)
    with probing(response, preferred, "preferred", batch_size, seed) as (probe, first):
        chosen, centres = probe.units(units, len(first)), probe.centres(centre, len(first))
        if 2 * planes * len(first) > MAX_PLANES:
            raise AdvgeomError(f"{2 * planes * len(first)} planes are over {MAX_PLANES}. Ask for fewer.")
        pool = unit_length(probe.flat(first if others is None else probe.stimuli(others, "others")))
        random, drawn = torch.Generator().manual_seed(int(seed)), [torch.empty(0, 2, dtype=torch.long)]
        for row, vector in enumerate(unit_length(probe.flat(first))):
            apart = ((pool @ vector).abs() < math.cos(math.radians(MIN_ANGLE))) & pool.any(1)
            allowed = apart.cpu().nonzero()[:, 0]
            picks = allowed[torch.randperm(len(allowed), generator=random)[:planes]]
            picks = torch.cat([picks, torch.full((planes,), -1)])
            drawn.append(torch.stack([torch.full_like(picks, row), picks], 1))
        owners, partners = torch.cat(drawn).T.contiguous()
        position = 0  # of the plane whose noise comes next

        def vectors(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            nonlocal position
            for _ in range(position, rows.start, rows.stop - rows.start):  # chunks that were done elsewhere
                torch.randn(rows.stop - rows.start, pool.shape[1], generator=random)
            position, picks = rows.stop, partners[rows]
            second = torch.randn(len(picks), pool.shape[1], generator=random).to(pool)
            second[picks >= 0] = pool[picks[picks >= 0]]
            return first[owners[rows]], second, centres[owners[rows]]

        fields = _measure(probe, chosen[owners], vectors, fitting, first, pool, centres, partners, seed)
    settings = _settings(fitting, centre, seed) | {"planes": planes}
    return Curvature(units=chosen[owners], partners=partners, **fields, settings=settings)


def axes(preferred: Tensor, other: Tensor) -> Tensor:
    """(p, 2, features): orthonormal axes of each plane, or zeros where the two vectors span none."""
    first, second = (unit_length(vectors.flatten(1).double()) for vectors in (preferred, other))
    second = second - first * (first * second).sum(1, keepdim=True)
    rounding = max(torch.finfo(vectors.dtype).eps for vectors in (preferred, other))
    spanning = first.any(1) & (second.norm(dim=1) > math.sqrt(rounding))
    return torch.stack([first, unit_length(second)], 1) * spanning[:, None, None]


def fit_planes(
    values: Callable[[Tensor, Tensor], Tensor],
    centres: Tensor,
    frames: Tensor,
    fitting: Fitting,
    batch_size: int,
    precision: float,
) -> dict[str, Tensor]:
    """Fit the planes centres[i] + (x, y) @ frames[i], in which `values(stimuli, i)` is the response."""

    def measure(plane: ndarray, x: ndarray, y: ndarray) -> ndarray:
        found = np.empty(len(plane))
        for start in range(0, len(plane), batch_size):
            rows = slice(start, start + batch_size)
            i = torch.tensor(plane[rows], device=frames.device)
            along, across = (torch.tensor(part[rows, None]).to(frames) for part in (x, y))
            stimuli = centres[i].addcmul_(frames[i, 0], along).addcmul_(frames[i, 1], across)
            found[rows] = values(stimuli, i).cpu().numpy()
        return found

    fields = fitting.run(measure, frames.flatten(1).any(1).cpu().numpy(), precision)
    return {name: torch.tensor(field) for name, field in fields.items()}


def _measure(probe: Probe, units: Tensor, vectors: Vectors, fitting: Fitting, *key: Any) -> dict[str, Any]:
    """`key` is all that `vectors` depends on. It is asked for ascending slices, but maybe not for each."""
    if fitting.maps and len(units) * fitting.points**2 > MAX_MAP_VALUES:
        raise AdvgeomError(
            f"Maps of {len(units)} planes would take over {MAX_MAP_VALUES >> 18} MB. "
            "Ask for maps of fewer planes."
        )

    def fit(rows: slice) -> dict[str, Tensor]:
        preferred, other, centres = vectors(rows)
        frames = axes(preferred.to(probe.device), other.to(probe.device)) * fitting.scale
        chosen = units[rows].to(probe.device)
        values = lambda stimuli, i: probe.values(stimuli, chosen[i])  # noqa: E731
        return fit_planes(values, centres, frames.to(centres), fitting, probe.batch_size, probe.precision)

    slices = fitting.chunks(len(units), CHUNK_VALUES // probe.shape.numel())
    parts = probe.chunks(fit, slices, units, fitting, key, title="Fitting planes")
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _settings(fitting: Fitting, centre: Any, seed: int) -> dict[str, Any]:
    return {**asdict(fitting), "scale": float(fitting.scale), "centred": centre is not None, "seed": seed}
