"""The Euler steps of `dynamics.evolve` for a convolutional dictionary, one image at a time in cache.

Only active neurons are drawn into the reconstruction, and no step leaves the kernel. Images are
flat and padded; codes are (positions, neurons). A position's pixels are at `bases[position] + taps`.
"""

import numpy as np
from numpy import ndarray

from advgeom.core.kernels import kernel
from advgeom.sparse.lanes import (
    LANES,
    beyond,
    combine,
    correlate,
    enlist,
    load,
    only,
    scratch,
    shrink,
    store,
    total,
    zeros,
)

TILE = 32  # positions that are analysed and then updated while still in the first-level cache


@kernel
def _explain(
    image: ndarray, codes: ndarray, atoms: ndarray, bases: ndarray, taps: ndarray, inside: ndarray
) -> None:
    """Subtract the codes' reconstruction from the image, and clear the padding."""
    width, stride = codes.shape[1], atoms.shape[1]
    offsets, weights, patch = np.empty(width, np.int64), np.empty(width, atoms.dtype), scratch(stride, atoms)
    for position in range(len(bases)):
        code, base, count = codes[position], bases[position], np.int64(0)
        for j in range(0, width, LANES):
            count = enlist(beyond(load(code, j), 0.0, True), code, j, stride, offsets, weights, count)
        if count:
            for j in range(0, stride, LANES):
                store(patch, j, combine(atoms, j, offsets, weights, count))
            for p in range(len(taps)):
                image[base + taps[p]] -= patch[p]
    for i in range(len(image)):
        image[i] *= inside[i]


@kernel
def run(
    start: int, stop: int, x: ndarray, atoms: ndarray, panels: ndarray, layout: tuple, rule: tuple,
    step: float, codes: ndarray, energies: ndarray, masks: ndarray,
) -> None:  # fmt: skip
    (bases, taps, inside), (threshold, signed, hard) = layout, rule
    width, steps = codes.shape[2], energies.shape[1] - 1
    potentials, pulls = scratch(len(bases) * width, x), scratch(TILE * width, x).reshape(TILE, width)
    residual = np.empty(x.shape[1], x.dtype)
    for row in range(start, stop):
        code, cost = codes[row], 0.0
        for j in range(0, len(potentials), LANES):
            store(potentials, j, zeros(x))
            store(code, j, zeros(x))
        for t in range(steps + 1):
            for i in range(len(residual)):
                residual[i] = x[row, i]
            _explain(residual, code, atoms, bases, taps, inside)
            for i in range(len(residual)):
                cost += np.float64(residual[i]) ** 2 / 2
            energies[row, t], cost = cost, 0.0
            for first in range(0, len(bases) if t < steps else 0, TILE):
                tile, paid = bases[first : first + TILE], zeros(x)
                correlate(residual, tile, taps, panels, pulls)
                for j in range(0, len(tile) * width, LANES):
                    at = first * width + j
                    u = load(potentials, at)
                    u = u + (load(pulls, j) + load(code, at) - u) * step
                    bits, a = shrink(u, threshold, signed, hard)
                    store(potentials, at, u)
                    store(code, at, a)
                    paid = paid + (only(bits, zeros(x) + threshold**2 / 2) if hard else a * (u - a))
                    if masks.shape[2]:
                        masks[row, t, at // LANES] = bits
                cost += total(paid)


@kernel
def pull_back(
    start: int, stop: int, slopes: ndarray, atoms: ndarray, panels: ndarray, layout: tuple, step: float,
    masks: ndarray, out: ndarray,
) -> None:  # fmt: skip
    """`dynamics.pull_back`, which overwrites `slopes`. `out` comes zeroed."""
    bases, taps, inside = layout
    width, steps = slopes.shape[2], masks.shape[1]
    pulls, residual = scratch(TILE * width, out).reshape(TILE, width), np.empty(out.shape[1], out.dtype)
    for row in range(start, stop):
        adjoint = slopes[row]
        for j in range(0, adjoint.size, LANES):
            store(adjoint, j, only(masks[row, steps - 1, j // LANES], load(adjoint, j)))
        for t in range(steps - 1, -1, -1):
            for i in range(len(residual)):
                residual[i] = 0
            _explain(residual, adjoint, atoms, bases, taps, inside)
            for i in range(len(residual)):
                out[row, i] -= out.dtype.type(step) * residual[i]
            for first in range(0, len(bases) if t else 0, TILE):
                tile = bases[first : first + TILE]
                correlate(residual, tile, taps, panels, pulls)
                for j in range(0, len(tile) * width, LANES):
                    at = first * width + j
                    g = load(adjoint, at)
                    back = only(masks[row, t - 1, at // LANES], g + load(pulls, j))
                    store(adjoint, at, g + (back - g) * step)
