"""The kernel of the neighbour search: measure exactly every reference that its lower bound leaves in doubt.

Each list of neighbours is a max-heap ordered by (squared distance, index). Bounds are non-negative
floats compared by their bits, or the upper 16 of those, as integers. That keeps the loops over them
vectorised. The largest integer marks a reference that may not join a list.
"""

import numpy as np
from numpy import ndarray

from advgeom.core.kernels import kernel, lowest_bit, subroutine

STRIDE = 32  # bounds that are passed over at once if none of them is wanted


@subroutine
def _admit(squares: ndarray, indices: ndarray, square: float, index: int, repeated: bool) -> None:
    """Replace the top of a heap by a reference. In a `repeated` scan it may be in the heap already."""
    size = len(squares)
    for at in range(size if repeated else 0):
        if indices[at] == index:
            return
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size:
            a, b = squares[child], squares[child + 1]
            child += (b > a) | ((b == a) & (indices[child + 1] > indices[child]))
        if squares[child] < square or (squares[child] == square and indices[child] < index):
            break
        squares[at], indices[at] = squares[child], indices[child]
        at = child
    squares[at], indices[at] = square, index


@subroutine
def _seed_limit(bounds: ndarray, least: ndarray, k: int, barred: int) -> int:
    """Return a value that k bounds, and few more, do not exceed: the k-th smallest of groups' minima."""
    groups = len(least)
    kind = bounds.dtype.type
    low = 0
    high = barred - 1
    for j in range(groups):
        least[j] = barred
    for start in range(0, len(bounds), groups):
        part = bounds[start : start + groups]
        for j in range(len(part)):
            least[j] = part[j] if part[j] < least[j] else least[j]
    while high - low > (1 if bounds.itemsize == 2 else 1024):
        middle = (low + high) // 2
        count = np.int32(0)
        for j in range(groups):
            count = np.int32(count + (least[j] <= kind(middle)))
        low, high = (low, middle) if count >= k else (middle, high)
    return high


@subroutine
def _collect(
    every: ndarray, paired: ndarray, limit: int, pair_limit: int, marks: ndarray, found: ndarray
) -> int:
    """List the references whose bound is within either list's limit, and return how many there are."""
    kind = every.dtype.type
    count = 0
    if pair_limit < 0:
        for j in range(len(every)):
            marks[j] = every[j] <= kind(limit)
    else:
        for j in range(len(every)):
            marks[j] = (every[j] <= kind(limit)) | (paired[j] <= kind(pair_limit))
    words = marks.view(np.uint64)
    for w in range(0, len(words), STRIDE // 8):
        if words[w] | words[w + 1] | words[w + 2] | words[w + 3]:
            mask = np.int64(0)
            for i in range(4):  # the product gathers eight bytes' lowest bits in its top byte
                mask |= np.int64((words[w + i] * np.uint64(0x0102040810204080)) >> np.uint64(56)) << 8 * i
            while mask:
                found[count] = 8 * w + lowest_bit(mask)
                count = count + 1
                mask = mask & (mask - 1)
    return count


@subroutine
def _measure(query: ndarray, block: ndarray, rows: ndarray) -> tuple[float, float, float, float]:
    """Return the squared distances to four rows in double precision. Four streams hide memory's latency."""
    a, b, c, d = block[rows[0]], block[rows[1]], block[rows[2]], block[rows[3]]
    sa = sb = sc = sd = 0.0
    for j in range(len(query)):
        q = np.float64(query[j])
        da, db, dc, dd = a[j] - q, b[j] - q, c[j] - q, d[j] - q
        sa += da * da
        sb += db * db
        sc += dc * dc
        sd += dd * dd
    return sa, sb, sc, sd


@subroutine
def _worst(squares: ndarray, pair: ndarray, scale: float, shift: int) -> tuple:
    """Return the bound above which a reference cannot join each of a query's lists, or -1 for no list."""
    second = np.float32(squares[-1, 0] * scale).view(np.int32) >> shift if pair[0] >= 0 else -1
    return np.float32(squares[0, 0] * scale).view(np.int32) >> shift, second


@subroutine
def _offer(
    queue: ndarray, at: int, end: int, edge: int, row: int, queries: tuple, references: tuple, four: ndarray
) -> int:
    """Measure the (reference, bound) in queue[:, at:end], up to reference `edge`. Returns the next `at`."""
    points, pairs, squares, indices = queries
    block, labels, numbers, scale, shift, repeated = references
    point, pair, worst, listed = points[row], pairs[row], squares[row], indices[row]
    original, predicted = pair[0], pair[1]
    while at < end and queue[0, at] < edge:
        (limit, pair_limit), size = _worst(worst, pair, scale, shift), 0
        while at < end and size < 4:
            j = queue[0, at]
            in_pair = (labels[j] == original) | (labels[j] == predicted)
            if (queue[1, at] <= limit) | (in_pair & (queue[1, at] <= pair_limit)):
                for i in range(size, 4):
                    four[i] = j
                size += 1
            at += 1
        if size == 0:
            break
        measured = _measure(point, block, four)
        for i in range(size):
            in_pair = (original >= 0) & ((labels[four[i]] == original) | (labels[four[i]] == predicted))
            square, index = measured[i], numbers[four[i]]
            for which in range(1 + in_pair):
                if square < worst[which, 0] or (square == worst[which, 0] and index < listed[which, 0]):
                    _admit(worst[which], listed[which], square, index, repeated)
    return at


@kernel
def scan(
    start: int,
    stop: int,
    rows: ndarray,
    bounds: ndarray,
    limits: tuple[bool, int, int, int],
    queries: tuple,
    references: tuple,
    done: ndarray,
) -> None:
    """Merge a block of references into the lists of the queries rows[start:stop].

    List 0 admits every reference; list 1 admits those whose label is in the query's pair. With `seeding`
    the likeliest references are measured first, and then all that could still beat a list's worst.
    A query with more than `patience` of those is left unfinished, with `done` false, for a repeated
    scan. The others' wait in a queue, and are measured one cache-sized span of the block at a time.
    """
    seeding, patience, capacity, cache_bytes = limits
    _, pairs, squares, _ = queries
    block, labels, _, scale, shift, _ = references
    n = len(block)
    k = squares.shape[2]
    barred = bounds.dtype.type(0x7FFFFFFF >> shift)
    paired = np.empty(n, bounds.dtype)
    least = np.empty(128 * (k // 16 + 1), bounds.dtype)
    marks = np.empty(-(-n // STRIDE) * STRIDE, np.uint8)
    for j in range(n, len(marks)):
        marks[j] = 0
    queue = np.empty((2, min(capacity, (stop - start) * n) + n), np.int32)
    four = np.empty(4, np.int64)
    heads = np.empty(stop, np.int64)
    tails = np.empty(stop, np.int64)
    first = start
    used = 0
    for at in range(start, stop):
        row = rows[at]
        original, predicted = pairs[row, 0], pairs[row, 1]
        every = bounds[at]
        if original >= 0:
            for j in range(n):
                paired[j] = every[j] | (barred * ((labels[j] != original) & (labels[j] != predicted)))
        count = 0
        for step in range(0 if seeding else 1, 2):
            _offer(queue, used, used + count, n, row, queries, references, four)
            limit, pair_limit = _worst(squares[row], pairs[row], scale, shift)
            if step == 0:
                limit = min(limit, _seed_limit(every, least, k, barred))
                pair_limit = min(pair_limit, _seed_limit(paired, least, k, barred)) if original >= 0 else -1
            count = _collect(every, paired, limit, pair_limit, marks, queue[0, used:])
            done[at] = count <= patience
            if not done[at]:
                count = 0
                break
            for i in range(used, used + count):
                j = queue[0, i]
                queue[1, i], every[j], paired[j] = every[j], barred, barred
        heads[at], tails[at] = used, used + count
        used += count
        if used >= capacity or at == stop - 1:
            spans = 1 + min(block.nbytes // cache_bytes, used // (8 * (at + 1 - first)))
            for span in range(1, spans + 1):
                edge = n * span // spans
                for i in range(first, at + 1):
                    heads[i] = _offer(queue, heads[i], tails[i], edge, rows[i], queries, references, four)
            first = at + 1
            used = 0
