"""The Euler steps of `dynamics.euler_steps` for a convolutional dictionary, one image at a time in cache.

Only the forward analysis is a dense convolution. Everything else touches the active neurons alone, which bit
masks list. Images are flat and padded, with the channels last. Codes are flat too, with `width` neurons for
each position in turn.

A `layout` holds four arrays. Position p covers the pixels at `bases[p] + taps`. The short vectors at
`bases[p] + pieces` cover the same pixels and a few more, in the order of a row of `atoms`, which is zero at
the surplus ones. `inside` is zero in the padding and one elsewhere.
"""

import numpy as np
from numpy import ndarray

from advgeom.core.kernels import kernel, lowest_bit, subroutine
from advgeom.sparse._kernels.simd import (
    LANES,
    PANEL,
    SHORT,
    aligned_empty,
    correlate,
    inlined,
    load,
    load_short,
    masked,
    shrink,
    store,
    sum_rows,
    total,
    zeros,
)

TILE = 48  # positions that are analysed and then updated while still in the first-level cache


@inlined
def _list_marked(words: ndarray, state: ndarray, places: ndarray, values: ndarray) -> np.int64:
    """List the places whose bit is set, with the values that `state` has there. Return their number."""
    count = np.uint64(0)
    for word in range(len(words)):
        bits = words[word]
        while bits:
            place = np.uint64(word * LANES + lowest_bit(bits))
            bits &= bits - 1
            places[count], values[count] = place, state[place]
            count += np.uint64(1)
    return np.int64(count)


@inlined
def _take_position(
    places: ndarray, values: ndarray, first: int, width: int, stride: int, offsets: ndarray, weights: ndarray
) -> tuple[np.int64, np.int64]:
    """Copy the listed neurons of one position, from `first` on. Return that position and their number."""
    position = np.int64(np.uint32(places[first]) // np.uint32(width))
    count = np.int64(0)
    while first + count < len(places) and places[np.uint64(first + count)] < (position + 1) * width:
        at, to = np.uint64(first + count), np.uint64(count)
        offsets[to], weights[to] = (places[at] - position * width) * stride, values[at]
        count += 1
    return position, count


@inlined
def _read_patch(image: ndarray, base: int, pieces: ndarray, patch: ndarray) -> None:
    for piece in range(len(pieces)):
        store(patch, piece * SHORT, load_short(image, base + pieces[piece]))


@inlined
def _add_to_rows(matrix: ndarray, patch: ndarray, offsets: ndarray, weights: ndarray, count: int) -> None:
    """Add weights[i] times the patch to the row at offsets[i]."""
    for j in range(0, len(patch), LANES):
        values = load(patch, j)
        for i in range(count):
            store(matrix, offsets[i] + j, load(matrix, offsets[i] + j) + values * weights[i])


@subroutine
def _subtract_reconstruction(
    image: ndarray,
    places: ndarray,
    values: ndarray,
    width: int,
    atoms: ndarray,
    layout: tuple,
    learning: tuple,
) -> None:
    """Subtract a listed code's reconstruction from the image, and clear the padding.

    Unless the arrays in `learning` are empty, the code's correlation with the first is added to the second.
    """
    bases, _, pieces, inside = layout
    other, by_weight = learning
    stride = atoms.shape[1]
    offsets, weights = np.empty(width, np.int64), np.empty(width, atoms.dtype)
    patch = aligned_empty(stride, atoms)
    first = np.int64(0)
    while first < len(places):
        position, count = _take_position(places, values, first, width, stride, offsets, weights)
        first += count
        for j in range(0, stride, LANES):
            store(patch, j, sum_rows(atoms, j, offsets, weights, count))
        for piece in range(len(pieces)):
            at = bases[position] + pieces[piece]
            store(image, at, load_short(image, at) - load_short(patch, piece * SHORT))
        if len(other):
            _read_patch(other, bases[position], pieces, patch)
            _add_to_rows(by_weight, patch, offsets, weights, count)
    for i in range(len(image)):
        image[i] *= inside[i]


@kernel
def run(
    x: ndarray,
    atoms: ndarray,
    panels: ndarray,
    layout: tuple,
    rule: tuple,
    step: float,
    code: ndarray,
    energies: ndarray,
    masks: ndarray,
    residuals: ndarray,
    history: ndarray,
) -> int:
    """Fill in one image's code and energies, and the masks of the code at the start and after each step.

    If `residuals` has a row for each step, it gets the residuals before them, and `history` gets the values
    of the active neurons in turn. Return how many those are.
    """
    bases, taps, _, _ = layout
    threshold, signed, hard = rule
    width = len(panels) * PANEL
    potentials, drives = aligned_empty(len(code), x), aligned_empty(TILE * width, x)
    places, residual = np.empty(len(code), np.int64), np.empty_like(x)
    potentials[:], code[:], masks[0] = 0, 0, 0
    cost, saved = 0.0, 0
    for t in range(len(masks)):
        values = history[saved:]
        count = _list_marked(masks[t], code, places, values)
        for i in range(len(x)):
            residual[i] = x[i]
        _subtract_reconstruction(residual, places[:count], values, width, atoms, layout, (x[:0], atoms))
        for i in range(len(x)):
            cost += np.float64(residual[i]) ** 2 / 2
        energies[t], cost = cost, 0.0
        if t < len(residuals):
            saved += count
            for i in range(len(x)):
                residuals[t, i] = residual[i]
        for first in range(0, len(bases) if t + 1 < len(masks) else 0, TILE):
            tile = bases[first : first + TILE]
            correlate(residual, tile, taps, panels, drives)
            drives[len(tile) * width :] = 0  # the last vector may reach past the last position
            penalty = zeros(x)
            for j in range(0, len(tile) * width, LANES):
                at = first * width + j
                u = load(potentials, at)
                u = u + (load(drives, j) + load(code, at) - u) * step
                store(potentials, at, u)
                bits, a = shrink(u, threshold, signed, hard)
                store(code, at, a)
                penalty = penalty + (masked(bits, zeros(x) + threshold**2 / 2) if hard else a * (u - a))
                masks[t + 1, at // LANES] = bits
            cost += total(penalty)
    return saved


@subroutine
def _add_drives(
    adjoint: ndarray,
    places: ndarray,
    image: ndarray,
    step: float,
    width: int,
    atoms: ndarray,
    layout: tuple,
    learning: tuple,
) -> None:
    """Add `step` times the image's product with each listed neuron's atom to its place in `adjoint`.

    Unless the arrays in `learning` are empty, the first holds a code at these places, and its correlation
    with the image is added to the second.
    """
    bases, _, pieces, _ = layout
    code, by_weight = learning
    stride = atoms.shape[1]
    offsets, weights = np.empty(width, np.int64), np.empty(width, atoms.dtype)
    patch = aligned_empty(stride, atoms)
    patch[:] = 0
    values = code if len(code) else adjoint
    first = np.int64(0)
    while first < len(places):
        position, count = _take_position(places, values, first, width, stride, offsets, weights)
        _read_patch(image, bases[position], pieces, patch)
        for i in range(count):
            product = load(atoms, offsets[i]) * load(patch, 0)
            for j in range(LANES, stride, LANES):
                product = product + load(atoms, offsets[i] + j) * load(patch, j)
            adjoint[np.uint64(places[first + i])] += step * total(product)
        if len(code):
            _add_to_rows(by_weight, patch, offsets, weights, count)
        first += count


@kernel
def gradients(
    adjoint: ndarray,
    atoms: ndarray,
    width: int,
    layout: tuple,
    step: float,
    masks: ndarray,
    residuals: ndarray,
    history: ndarray,
    by_input: ndarray,
    by_weight: ndarray,
) -> None:
    """Run the adjoint of `dynamics.input_gradient` for one image, from its code's gradient in `adjoint`.

    The gradients, divided by the step, are added to `by_input` and to `by_weight`, which is shaped like
    `atoms`. The second needs the residuals and history of `run`, and is left alone if they are empty.
    """
    places, values = np.empty(len(adjoint), np.int64), np.empty_like(adjoint)
    residual = np.empty_like(by_input)
    support = masks[-1].copy()  # of the adjoint: the neurons that are active in any later step
    for j in range(0, len(adjoint), LANES):
        store(adjoint, j, masked(support[j // LANES], load(adjoint, j)))
    unread = len(history)
    for t in range(len(masks) - 2, -1, -1):
        count = _list_marked(support, adjoint, places, values)
        residual[:] = 0
        learning = residuals[t] if len(residuals) else residual[:0], by_weight
        _subtract_reconstruction(residual, places[:count], values, width, atoms, layout, learning)
        for i in range(len(residual)):
            by_input[i] -= residual[i]
        # An active neuron's own term cancels its decay, so it gets its old value back.
        count = _list_marked(masks[t], adjoint, places, values)
        for j in range(0, len(adjoint), LANES):
            store(adjoint, j, load(adjoint, j) * (1 - step))
            support[j // LANES] |= masks[t, j // LANES]
        for i in range(count):
            adjoint[np.uint64(places[i])] = values[i]
        code = history[max(0, unread - count) : unread]
        unread -= len(code)
        _add_drives(adjoint, places[:count], residual, step, width, atoms, layout, (code, by_weight))
