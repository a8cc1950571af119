"""The Euler steps of `dynamics.euler_steps` for a dense dictionary, on the few neurons that matter.

Most neurons never fire, and one that does not affects no other. So each input is stepped on a working
set, whose Gram matrix is copied into a block that fits the cache. The result is exact because a neuron
joins no later than the step at which it crosses the threshold, which a bound guarantees:

A silent neuron's potential is w.z, where z is the residual x - a W passed through the potentials'
own low-pass filter. z moves slowly through few dimensions. We keep a small orthonormal basis, know every
neuron's product with each basis vector, and split z = sum of g_i e_i + rest. Then
|w.z - sum of g_i (w.e_i)| <= |w| |rest|, and whoever may be past the threshold joins. When the rest
grows, it becomes a new basis vector: one pass over all neurons, about eight times in a run.

Vectors in input space are never formed. Each is v = c x - m W, held as the share c, the mixture m, and
its products q = W v on the working set, so that v.v' = c (x.v') - m.q'.
"""

import numpy as np
from numpy import ndarray

from advgeom.core.kernels import kernel, lowest_bit, subroutine
from advgeom.sparse._kernels.simd import (
    LANES,
    above,
    aligned_empty,
    append_marked,
    beyond,
    dot,
    excitation,
    inlined,
    load,
    masked,
    padded,
    shrink,
    store,
    subtract_rows,
    sum_adjacent_rows,
    sum_rows,
    total,
    zeros,
)

LONGEST_REST = 0.2  # in thresholds; longer means fewer passes but more needless members
COPY_COST = 16  # multiplications in the time of copying one number into the table
BASIS = 24  # the most basis vectors; each slows every step, and a full basis starts again
# The rows of an input's table, each over the working set. Its Gram matrix follows them.
POTENTIAL, CODE, FILTERED, DRIVE, REST_MIXTURE, REST_PRODUCTS, MIXTURES = range(7)
PRODUCTS = MIXTURES + BASIS
GRAM = PRODUCTS + BASIS
# The rows of the basis's numbers: c, x.e, z.e, and what the last projection added to z.e.
SHARE, OVERLAP, COORDINATE, CHANGE = range(4)


@subroutine
def _table(room: int, like: ndarray) -> ndarray:
    """Allocate a table for `room` members. Rows of an odd number of cache lines spread over the cache."""
    return aligned_empty((GRAM + room) * (room + 16), like).reshape(GRAM + room, room + 16)


@subroutine
def _extend(table: ndarray, gram: ndarray, members: ndarray, old: int, new: int) -> None:
    """Grow the working set from `old` to `new` members, keeping zeros up to the next whole vector."""
    stride = table.shape[1]
    for j in range(padded(old), padded(new), LANES):
        for i in range(GRAM + old):
            store(table, i * stride + j, zeros(table))
    for k in range(old, new):
        store(table, (GRAM + k) * stride + padded(new) - LANES, zeros(table))
    first = np.uint64(GRAM)  # Unsigned indices spare Numba's test for negative ones.
    for k in range(np.uint64(old), np.uint64(new)):
        source = gram[members[k]]
        for i in range(k + np.uint64(1)):
            table[first + k, i] = table[first + i, k] = source[members[i]]


@inlined
def _project(
    table: ndarray, width: int, basis: ndarray, rank: int, share: float, power: float
) -> tuple[float, float, float]:
    """Take the basis out of the rest. Returns the rest's share, its product with x, and its length."""
    stride = table.shape[1]
    change = basis[CHANGE]
    mixture = REST_MIXTURE * stride
    products = REST_PRODUCTS * stride
    left = share
    for i in range(rank):
        change[i] = share * basis[OVERLAP, i] - dot(table, mixture, (PRODUCTS + i) * stride, width)
        basis[COORDINATE, i] += change[i]
        left -= change[i] * basis[SHARE, i]
    for j in range(0, width, LANES):
        for rest, first in ((mixture, MIXTURES), (products, PRODUCTS)):
            known = sum_adjacent_rows(table, first * stride + j, stride, change, rank)
            store(table, rest + j, load(table, rest + j) - known)
    overlap = left * power - dot(table, mixture, DRIVE * stride, width)
    return left, overlap, np.sqrt(max(0.0, left * overlap - dot(table, mixture, products, width)))


@subroutine
def _run_one(
    table: ndarray,
    outside: ndarray,
    gram: ndarray,
    norms: ndarray,
    rule: tuple,
    step: float,
    power: float,
    drive: ndarray,
    energies: ndarray,
    members: ndarray,
    masks: ndarray,
) -> tuple:
    """Run all steps for one input, whose squared length is `power`, and leave its code in the table.

    `outside` holds every neuron's product with each basis vector. Returns the size of the working set, or
    -1 if the table is too small, and the number of multiplications.
    """
    threshold, signed, hard = rule
    neurons = len(gram)
    stride = table.shape[1]
    steps = len(energies) - 1
    offsets = np.empty(stride, np.int64)
    weights = np.empty(stride, gram.dtype)
    joined = np.zeros(neurons // LANES, np.int64)
    basis = np.zeros((4, BASIS), gram.dtype)
    code = table[CODE]
    coordinates = basis[COORDINATE]
    longest = norms[neurons]
    length = np.sqrt(power)
    noise = np.sqrt(np.finfo(gram.dtype).eps) * length  # what rounding can hide of the rest
    limit = max(LONGEST_REST * threshold / longest, 2 * noise)
    basis[SHARE, 0], basis[OVERLAP, 0] = 1 / length if length else 0, length
    for j in range(0, neurons, LANES):
        store(outside, j, load(drive, j) * basis[SHARE, 0])
    size = np.int64(0)
    rank = np.int64(1)
    work = np.int64(0)
    share = 0.0

    for t in range(steps + 1):
        # Threshold the working set, and take one Euler step on it.
        width = padded(size)
        count = np.int64(0)
        for j in range(0, width, LANES):
            bits, a = shrink(load(table, j), threshold, signed, hard)
            store(code, j, a)
            count = append_marked(bits, code, j, stride, offsets, weights, count)
            if len(masks):
                masks[j // LANES, t] = bits
        energy = zeros(table)
        work = work + count * width
        for j in range(0, width, LANES):
            inhibition = sum_rows(table, GRAM * stride + j, offsets, weights, count)
            u, a, b = load(table, j), load(code, j), load(table, DRIVE * stride + j)
            energy = energy + a * (inhibition * 0.5 - b + (u - a))
            u = u + (b - inhibition + a - u) * step
            filtered = load(table, FILTERED * stride + j)
            filtered = filtered + (a - filtered) * step
            store(table, j, u)
            store(table, FILTERED * stride + j, filtered)
            store(table, REST_MIXTURE * stride + j, filtered)
            store(table, REST_PRODUCTS * stride + j, u - filtered)
        energies[t] = power / 2 + total(energy) + (count * threshold**2 / 2 if hard else 0.0)
        share += step * (1 - share)
        if t == steps or not np.isfinite(energies[t]):
            energies[steps] = energies[t]
            break

        # Split z into the basis and a rest. A long rest becomes a new basis vector.
        rank = np.int64(1) if rank == BASIS else rank
        for i in range(rank):
            coordinates[i] = 0
        left = share
        overlap = 0.0
        rest = 0.0
        for _ in range(2):  # a rest that is to join the basis is projected twice, or rounding bends the basis
            left, overlap, rest = _project(table, width, basis, rank, left, power)
            if rest <= limit:
                break
        if rest > limit:
            basis[SHARE, rank], basis[OVERLAP, rank], coordinates[rank] = left / rest, overlap / rest, rest
            products = outside[rank]
            count = np.int64(0)
            for k in range(size):
                table[MIXTURES + rank, k] = weights[count] = table[REST_MIXTURE, k] / rest
                offsets[count] = members[k] * neurons
                count += weights[count] != 0
            for j in range(0, neurons, LANES):
                store(products, j, load(drive, j) * basis[SHARE, rank])
            subtract_rows(products, neurons, gram, offsets, weights, count)
            for k in range(size):
                table[PRODUCTS + rank, k] = products[members[k]]
            rank = rank + 1
            rest = 0.0
            work = work + count * neurons

        # Admit every neuron that may be past the threshold, with the potential that it has by now.
        old = size
        doubt = np.hypot(rest, noise)
        for j in range(0, neurons, LANES):
            guess = sum_adjacent_rows(outside, j, neurons, coordinates, rank)
            word = np.uint64(j) // np.uint64(LANES)
            bits = above(excitation(guess, signed) + load(norms, j) * doubt, threshold) & ~joined[word]
            joined[word] |= bits
            while bits:
                members[size] = j + lowest_bit(bits)
                size = size + 1
                bits = bits & (bits - 1)
        if size > len(table) - GRAM:
            return -1, work
        if size > old:
            _extend(table, gram, members, old, size)
        for k in range(old, size):
            table[DRIVE, k] = b_k = drive[members[k]]
            table[POTENTIAL, k] = share * b_k - dot(table, (GRAM + k) * stride, FILTERED * stride, width)
            for i in range(rank):
                table[PRODUCTS + i, k] = outside[i, members[k]]
    return size, work


@kernel
def run(
    start: int,
    stop: int,
    x: ndarray,
    gram: ndarray,
    norms: ndarray,
    rule: tuple,
    step: float,
    codes: ndarray,
    energies: ndarray,
    members: ndarray,
    sizes: ndarray,
    masks: ndarray,
) -> int:
    """Replace the drives in `codes` by the codes, and return the work done, counted in multiplications.

    `norms` holds each atom's length, and then the longest.
    """
    neurons = len(gram)
    table = _table(min(neurons, 512), gram)
    outside = aligned_empty(BASIS * neurons, gram).reshape(BASIS, neurons)
    row = start
    spent = 0
    while row < stop:
        power = 0.0
        code = codes[row]
        for i in range(x.shape[1]):
            power += np.float64(x[row, i]) ** 2
        size, work = _run_one(
            table, outside, gram, norms, rule, step, power, code, energies[row], members[row], masks[row]
        )
        if size < 0:
            table = _table(min(neurons, 2 * (len(table) - GRAM)), gram)
            continue
        for j in range(0, neurons, LANES):
            store(code, j, zeros(code))
        for k in range(size):
            code[members[row, k]] = table[CODE, k]
        sizes[row] = size
        row = row + 1
        spent = spent + work + COPY_COST * size**2
    return spent


@kernel
def input_gradient(
    start: int,
    stop: int,
    code_gradient: ndarray,
    gram: ndarray,
    atoms: ndarray,
    step: float,
    members: ndarray,
    sizes: ndarray,
    masks: ndarray,
    out: ndarray,
) -> None:
    """Compute `dynamics.input_gradient` on each working set. `out` comes zeroed, as wide as `atoms`."""
    table = _table(masks.shape[1] * LANES, gram)
    steps = masks.shape[2] - 1
    stride = table.shape[1]
    adjoint = table[POTENTIAL]
    offsets = np.empty(stride, np.int64)
    weights = np.empty(stride, gram.dtype)
    for row in range(start, stop):
        size = sizes[row]
        width = padded(size)
        _extend(table, gram, members[row], np.int64(0), size)
        for k in range(size):
            adjoint[k] = (
                code_gradient[row, members[row, k]] if masks[row, k // LANES, steps] >> k % LANES & 1 else 0
            )
        for t in range(steps - 1, -1, -1):
            count = np.int64(0)
            for j in range(0, width, LANES):
                count = append_marked(
                    beyond(load(adjoint, j), 0.0, True), adjoint, j, stride, offsets, weights, count
                )
            for j in range(0, width, LANES):
                g = load(adjoint, j)
                bits = masks[row, j // LANES, t]
                store(table, DRIVE * stride + j, load(table, DRIVE * stride + j) - g * step)
                back = zeros(table)
                if bits:
                    back = masked(bits, g - sum_rows(table, GRAM * stride + j, offsets, weights, count))
                store(adjoint, j, g + (back - g) * step)
        for k in range(size):
            offsets[k] = members[row, k] * atoms.shape[1]
        subtract_rows(out[row], atoms.shape[1], atoms, offsets, table[DRIVE], size)
