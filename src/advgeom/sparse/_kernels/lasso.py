"""The lasso, min 1/2 a.G a - b.a + threshold |a|_1, one input at a time on the CPU.

Coordinate descent finds nearly the right support. An active-set method (after Lawson and Hanson's
NNLS) then makes the answer exact. It keeps the inverse of the support's Gram matrix in float64, with
a small ridge, so that dependent atoms give a long step that ends where one of them leaves. Every
round starts from a fresh gradient, so neither the ridge nor rounding in the inverse biases the answer.
"""

import numpy as np
from numpy import ndarray

from advgeom.core.kernels import kernel, lowest_bit, subroutine
from advgeom.sparse._kernels.simd import LANES, aligned_empty, beyond, load, store, subtract_rows, zeros

RELAXATION = 1.3  # over-relaxing each coordinate step about halves the sweeps that are needed
RIDGE = 1e-10  # the smallest pivot, relative to an atom's squared length, which keeps the inverse finite


@kernel
def descend(
    drives: ndarray, gram: ndarray, threshold: float, signed: bool, sweeps: int, codes: ndarray
) -> None:
    """Approximate the codes by coordinate descent. The threshold falls to its value in the first sweeps."""
    width = len(gram)
    slope = aligned_empty(width, gram)
    near = aligned_empty(LANES, gram)
    changes = aligned_empty(LANES, gram)
    offsets = np.empty(LANES, np.int64)
    for row in range(len(codes)):
        code = codes[row]
        top = threshold
        for j in range(width):
            slope[j], code[j] = drives[row, j], 0
            top = max(top, abs(slope[j]) if signed else slope[j])
        for sweep in range(sweeps):
            level = threshold * (top / threshold) ** max(0.0, 1 - (sweep + 1) / max(1, min(6, sweeps // 2)))
            for block in range(0, width, LANES):
                pull = load(slope, block)
                now = load(code, block)
                count = 0
                bits = beyond(pull, level, signed) | beyond(now, 0.0, signed)
                store(near, 0, pull)
                while bits:
                    lane = lowest_bit(bits)
                    bits &= bits - 1
                    j = block + lane
                    reach = RELAXATION / gram[j, j]
                    free = code[j] + reach * near[lane]
                    new = max(free - reach * level, 0.0) + (min(free + reach * level, 0.0) if signed else 0.0)
                    if new != code[j]:
                        offsets[count], changes[count], code[j] = j * width, new - code[j], new
                        store(near, 0, load(near, 0) - load(gram, j * width + block) * changes[count])
                        count += 1
                subtract_rows(slope, width, gram, offsets, changes, count)


@subroutine
def _multiply(inverse: ndarray, size: int, vector: ndarray, out: ndarray) -> None:
    """Write the product of the inverse's first `size` rows with a vector to `out`."""
    for j in range(0, size, LANES):
        result = zeros(out)
        for i in range(size):
            result = result + load(inverse, i * len(inverse) + j) * vector[i]
        store(out, j, result)


@subroutine
def _add_outer(inverse: ndarray, size: int, vector: ndarray, scale: float) -> None:
    """Add `scale` times the vector's outer product to the inverse."""
    for j in range(0, size, LANES):
        part = load(vector, j) * scale
        for i in range(size):
            at = i * len(inverse) + j
            store(inverse, at, load(inverse, at) + part * vector[i])


@subroutine
def _enter(
    gram: ndarray, inverse: ndarray, support: ndarray, size: int, j: int, work: ndarray, force: bool
) -> int:
    """Border the inverse with atom j, unless it depends on the support. Returns the new size."""
    column = work[0]
    image = work[1]
    for i in range(size):
        column[i] = gram[j, support[i]]
    _multiply(inverse, size, column, image)
    pivot = float(gram[j, j])
    for i in range(size):
        pivot -= column[i] * image[i]
    if size == len(inverse) or not (force or pivot > 1e-4 * gram[j, j]):
        return size
    for i in range(size + 1):
        inverse[i, size] = inverse[size, i] = 0
    support[size], image[size] = j, -1
    _add_outer(inverse, size + 1, image, 1 / max(pivot, max(RIDGE, np.finfo(gram.dtype).eps) * gram[j, j]))
    return size + 1


@subroutine
def _leave(inverse: ndarray, size: int, place: int, work: ndarray) -> None:
    """Drop an atom from the inverse. The last one takes its place."""
    column = work[0]
    last = size - 1
    for i in range(size):
        column[i] = inverse[place, i]
    _add_outer(inverse, size, column, -1 / column[place])
    for i in range(last):
        inverse[place, i] = inverse[i, place] = inverse[last, i]
    inverse[place, place] = inverse[last, last]


@subroutine
def _strongest(slope: ndarray, threshold: float, signed: bool, out: ndarray) -> int:
    """List the atoms that are pulled past the threshold, the strongest first, and count them."""
    count = 0
    for block in range(0, len(slope), LANES):
        bits = beyond(load(slope, block), threshold, signed)
        while bits:
            out[count] = block + lowest_bit(bits)
            bits &= bits - 1
            if abs(slope[out[count]]) > abs(slope[out[0]]):
                out[0], out[count] = out[count], out[0]
            count += 1
    return count


@subroutine
def _workspace(room: int) -> tuple[ndarray, ndarray, ndarray]:
    """Allocate the inverse, five vectors and the support. Lanes past the support hold junk, unused."""
    like = np.empty(0, np.float64)
    return (
        aligned_empty(room * room, like).reshape(room, room),
        aligned_empty(5 * room, like).reshape(5, room),
        np.empty(room, np.int64),
    )


@kernel
def finish(
    drives: ndarray,
    gram: ndarray,
    threshold: float,
    signed: bool,
    room: int,
    turns: int,
    codes: ndarray,
    settled: ndarray,
) -> None:
    """Turn approximate codes into exact ones. `room` is padded, and exceeds the dictionary's rank."""
    width = len(gram)
    inverse, work, support = _workspace(room)
    excess = work[2]
    step = work[3]
    sign = work[4]
    slope = aligned_empty(width, gram)
    values = aligned_empty(room, gram)
    offsets = np.empty(room, np.int64)
    waiting = np.empty(width, np.int64)
    for row in range(len(codes)):
        code = codes[row]
        size = np.int64(0)
        scale = 0.0
        for j in range(width):
            scale = max(scale, abs(drives[row, j]), abs(code[j]) * gram[j, j])
            if code[j] != 0:
                before, sign[size] = size, np.sign(code[j])
                size = _enter(gram, inverse, support, size, j, work, size == 0)
                code[j] *= size - before
        tolerance = noise = 2 * np.finfo(gram.dtype).eps * scale
        settled[row] = False
        for turn in range(turns):
            for j in range(0, width, LANES):
                store(slope, j, load(drives, row * width + j))
            for i in range(size):
                offsets[i], values[i] = support[i] * width, code[support[i]]
            subtract_rows(slope, width, gram, offsets, values, size)
            inside = 0.0
            for i in range(size):
                excess[i], slope[support[i]] = slope[support[i]] - threshold * sign[i], 0
                inside = max(inside, abs(excess[i]))
            count = _strongest(slope, threshold, signed, waiting)
            outside = abs(slope[waiting[0]]) - threshold if count else 0.0
            if max(inside, outside) <= tolerance:
                settled[row] = True
                break
            if max(inside, outside) < 100 * noise or turn > turns // 2:
                tolerance = min(2 * tolerance, 1000 * noise)  # rounding may keep it from getting closer
            if outside > max(inside, tolerance):
                for k in range(count):
                    j = waiting[k]
                    if abs(slope[j]) - threshold > outside / 3 and size < room - 1:
                        sign[size] = np.sign(slope[j])
                        excess[size] = slope[j] - threshold * sign[size]
                        size = _enter(gram, inverse, support, size, j, work, k == 0)
            while size:  # Newton steps, each cut short where an atom reaches zero and leaves
                _multiply(inverse, size, excess, step)
                share = 1.0
                blocking = -1
                for i in range(size):
                    if sign[i] * (code[support[i]] + share * step[i]) < 0:
                        share = max(0.0, -code[support[i]] / step[i])
                        blocking = i
                for i in range(size):
                    code[support[i]] = sign[i] * max(0.0, sign[i] * (code[support[i]] + share * step[i]))
                    excess[i] *= 1 - share
                if blocking < 0:
                    break
                code[support[blocking]] = 0
                _leave(inverse, size, blocking, work)
                size -= 1
                support[blocking], sign[blocking], excess[blocking] = support[size], sign[size], excess[size]


@kernel
def solve(
    start: int, stop: int, codes: ndarray, gram: ndarray, room: int, right_side: ndarray, out: ndarray
) -> None:
    """Solve G_SS out = right_side on each code's support S. `out` comes zeroed."""
    inverse, work, support = _workspace(room)
    for row in range(start, stop):
        size = np.int64(0)
        for j in range(codes.shape[1]):
            if codes[row, j] != 0:
                size = _enter(gram, inverse, support, size, j, work, size < room)
        for i in range(size):
            work[0, i] = right_side[row, support[i]]
        _multiply(inverse, size, work[0], work[1])
        for i in range(size):
            out[row, support[i]] = work[1, i]
