"""The Euler steps of `dynamics.euler_steps` for a convolutional dictionary, one image at a time in cache.

Only active neurons are drawn into the reconstruction, and no step leaves the kernel. Images are
flat and padded; codes are (positions, neurons). A position's pixels are at `bases[position] + taps`.
"""

import numpy as np
from numpy import ndarray

from advgeom.core.kernels import kernel
from advgeom.sparse._kernels.simd import (
    LANES,
    aligned_empty,
    append_marked,
    beyond,
    correlate,
    load,
    masked,
    shrink,
    store,
    sum_rows,
    total,
    zeros,
)

TILE = 32  # positions that are analysed and then updated while still in the first-level cache


@kernel
def _subtract_reconstruction(
    image: ndarray, codes: ndarray, atoms: ndarray, bases: ndarray, taps: ndarray, inside: ndarray
) -> None:
    """Subtract the codes' reconstruction from the image, and clear the padding."""
    width = codes.shape[1]
    stride = atoms.shape[1]
    offsets = np.empty(width, np.int64)
    weights = np.empty(width, atoms.dtype)
    patch = aligned_empty(stride, atoms)
    for position in range(len(bases)):
        code = codes[position]
        base = bases[position]
        count = np.int64(0)
        for j in range(0, width, LANES):
            count = append_marked(beyond(load(code, j), 0.0, True), code, j, stride, offsets, weights, count)
        if count:
            for j in range(0, stride, LANES):
                store(patch, j, sum_rows(atoms, j, offsets, weights, count))
            for p in range(len(taps)):
                image[base + taps[p]] -= patch[p]
    for i in range(len(image)):
        image[i] *= inside[i]


@kernel
def run(
    start: int,
    stop: int,
    x: ndarray,
    atoms: ndarray,
    panels: ndarray,
    layout: tuple,
    rule: tuple,
    step: float,
    codes: ndarray,
    energies: ndarray,
    masks: ndarray,
) -> None:
    """Fill in the codes and energies of the images start:stop, and their masks unless those are empty."""
    bases, taps, inside = layout
    threshold, signed, hard = rule
    width = codes.shape[2]
    steps = energies.shape[1] - 1
    potentials = aligned_empty(len(bases) * width, x)
    drives = aligned_empty(TILE * width, x).reshape(TILE, width)
    residual = np.empty(x.shape[1], x.dtype)
    for row in range(start, stop):
        code = codes[row]
        cost = 0.0
        for j in range(0, len(potentials), LANES):
            store(potentials, j, zeros(x))
            store(code, j, zeros(x))
        for t in range(steps + 1):
            for i in range(len(residual)):
                residual[i] = x[row, i]
            _subtract_reconstruction(residual, code, atoms, bases, taps, inside)
            for i in range(len(residual)):
                cost += np.float64(residual[i]) ** 2 / 2
            energies[row, t], cost = cost, 0.0
            for first in range(0, len(bases) if t < steps else 0, TILE):
                tile = bases[first : first + TILE]
                penalty = zeros(x)
                correlate(residual, tile, taps, panels, drives)
                for j in range(0, len(tile) * width, LANES):
                    at = first * width + j
                    u = load(potentials, at)
                    u = u + (load(drives, j) + load(code, at) - u) * step
                    bits, a = shrink(u, threshold, signed, hard)
                    store(potentials, at, u)
                    store(code, at, a)
                    penalty = penalty + (masked(bits, zeros(x) + threshold**2 / 2) if hard else a * (u - a))
                    if masks.shape[2]:
                        masks[row, t, at // LANES] = bits
                cost += total(penalty)


@kernel
def input_gradient(
    start: int,
    stop: int,
    code_gradient: ndarray,
    atoms: ndarray,
    panels: ndarray,
    layout: tuple,
    step: float,
    masks: ndarray,
    out: ndarray,
) -> None:
    """Compute `dynamics.input_gradient` into `out`, which comes zeroed. `code_gradient` is overwritten."""
    bases, taps, inside = layout
    width = code_gradient.shape[2]
    steps = masks.shape[1]
    drives = aligned_empty(TILE * width, out).reshape(TILE, width)
    residual = np.empty(out.shape[1], out.dtype)
    for row in range(start, stop):
        adjoint = code_gradient[row]
        for j in range(0, adjoint.size, LANES):
            store(adjoint, j, masked(masks[row, steps - 1, j // LANES], load(adjoint, j)))
        for t in range(steps - 1, -1, -1):
            for i in range(len(residual)):
                residual[i] = 0
            _subtract_reconstruction(residual, adjoint, atoms, bases, taps, inside)
            for i in range(len(residual)):
                out[row, i] -= out.dtype.type(step) * residual[i]
            for first in range(0, len(bases) if t else 0, TILE):
                tile = bases[first : first + TILE]
                correlate(residual, tile, taps, panels, drives)
                for j in range(0, len(tile) * width, LANES):
                    at = first * width + j
                    g = load(adjoint, at)
                    back = masked(masks[row, t - 1, at // LANES], g + load(drives, j))
                    store(adjoint, at, g + (back - g) * step)
