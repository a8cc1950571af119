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
def _sift(squares: ndarray, indices: ndarray, size: int, square: float, index: int) -> None:
    """Replace the top of a heap of `size` entries."""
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


@kernel
def unheap(start: int, stop: int, squares: ndarray, indices: ndarray) -> None:
    """Sort heaps in place, nearest first."""
    for row in range(start, stop):
        s, i = squares[row], indices[row]
        for size in range(len(s) - 1, 0, -1):
            square = s[size]
            index = i[size]
            s[size], i[size] = s[0], i[0]
            _sift(s, i, size, square, index)


@kernel
def merge(squares: ndarray, indices: ndarray, lists: ndarray, offered: ndarray, references: ndarray) -> None:
    """Offer heap lists[i] the reference references[i], at the squared distance offered[i]."""
    for i in range(len(lists)):
        s, j = squares[lists[i]], indices[lists[i]]
        if offered[i] < s[0] or (offered[i] == s[0] and references[i] < j[0]):
            _sift(s, j, len(s), offered[i], np.int64(references[i]))


@subroutine
def _seed_limit(bounds: ndarray, least: ndarray, k: int) -> int:
    """Return a value that k bounds, and few more, do not exceed: the k-th smallest of groups' minima."""
    groups = len(least)
    kind = bounds.dtype.type
    low = 0
    high = np.iinfo(bounds.dtype).max - 1
    least[:] = high + 1
    for start in range(0, len(bounds), groups):
        part = bounds[start : start + groups]
        for j in range(len(part)):
            least[j] = min(least[j], part[j])
    while high - low > (1 if bounds.itemsize == 2 else 1024):
        middle = kind((low + high) // 2)
        count = np.int32(0)
        for j in range(groups):
            count = np.int32(count + (least[j] <= middle))
        low, high = (low, int(middle)) if count >= k else (int(middle), high)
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


@kernel
def bound(products: ndarray, top: int, first: int, last: int, terms: tuple, out: ndarray) -> None:
    """Write the squared bound of `Sketch` for the queries from `top` on and the references first:last."""
    own = terms[0]
    squares = terms[1][0, first:]
    errors = terms[1][1, first:]
    zero = np.float32(0)
    shift = 16 if isinstance(out[0, 0], np.int16) else 0
    for i in range(len(products)):
        square = own[0, top + i]
        error = own[1, top + i]
        for j in range(last - first):
            least = np.sqrt(square + squares[j] - np.float32(2) * products[i, j]) - (error + errors[j])
            least = least if least > zero else zero  # NaN becomes 0 as well
            out[top + i, np.uint64(first + j)] = np.float32(least * least).view(np.int32) >> shift


@kernel
def bound_rows(start: int, stop: int, products: ndarray, terms: tuple) -> None:
    """Replace the products in the rows start:stop by their `bound`."""
    for row in range(start, stop):
        bound(products[row : row + 1].copy(), row, 0, products.shape[1], terms, products.view(np.int32))


@subroutine
def _worst(squares: ndarray, pair: ndarray, scale: float, shift: int) -> tuple:
    """Return the bound above which a reference cannot join each of a query's lists, or -1 for no list."""
    second = np.float32(squares[-1, 0] * scale).view(np.int32) >> shift if pair[0] >= 0 else -1
    return np.float32(squares[0, 0] * scale).view(np.int32) >> shift, second


@subroutine
def _offer(
    queue: ndarray, at: int, end: int, edge: int, query: tuple, references: tuple, four: ndarray
) -> int:
    """Measure the (reference, bound) in queue[:, at:end], up to reference `edge`. Returns the next `at`."""
    point, pair, squares, indices = query
    block, labels, offset, scale, shift = references
    while at < end and queue[0, at] < edge:
        (limit, pair_limit), size = _worst(squares, pair, scale, shift), 0
        while at < end and size < 4:
            j = queue[0, at]
            least = queue[1, at]
            if least <= limit or (least <= pair_limit and (labels[j] == pair[0] or labels[j] == pair[1])):
                four[size:] = j
                size += 1
            at += 1
        if size == 0:
            break
        measured = _measure(point, block, four)
        for i in range(size):
            square = measured[i]
            index = offset + four[i]
            label = labels[four[i]]
            for which in range(2 if pair[0] >= 0 and (label == pair[0] or label == pair[1]) else 1):
                if square < squares[which, 0] or (square == squares[which, 0] and index < indices[which, 0]):
                    _sift(squares[which], indices[which], squares.shape[1], square, index)
    return at


@subroutine
def _copy(source: ndarray, target: ndarray) -> None:
    """Copy one matrix into another of the same shape."""
    for i in range(len(source)):
        for j in range(source.shape[1]):
            target[i, j] = source[i, j]


@kernel
def scan(
    start: int,
    stop: int,
    rows: ndarray,
    bounds: ndarray,
    limits: tuple[int, int, int],
    queries: tuple,
    references: tuple,
    done: ndarray,
) -> None:
    """Merge a block of references into the lists of the queries rows[start:stop].

    List 0 admits every reference; list 1 admits those whose label is in the query's pair. The
    likeliest references are measured first, and then all that could still beat a list's worst.
    A query with more than `patience` of those is left as it was, with `done` false. The others'
    wait in a queue, and are measured one cache-sized span of the block at a time.
    """
    patience, capacity, cache_bytes = limits
    points, pairs, squares, indices = queries
    block, labels, _, scale, shift = references
    n = len(block)
    k = squares.shape[2]
    barred = bounds.dtype.type(np.iinfo(bounds.dtype).max)
    paired = np.empty(n, bounds.dtype)
    marks = np.zeros(-(-n // STRIDE) * STRIDE, np.uint8)
    least = np.empty(128 * (k // 16 + 1), bounds.dtype)
    four = np.empty(4, np.int64)
    queue = np.empty((2, min(capacity, (stop - start) * n) + n), np.int32)
    heads = np.empty(stop, np.int64)
    tails = np.empty(stop, np.int64)
    first = start
    used = 0
    for at in range(start, stop):
        row = rows[at]
        pair = pairs[rows[at]]
        every = bounds[at]
        query = points[row], pair, squares[row], indices[row]
        before = squares[row].copy(), indices[row].copy()
        if pair[0] >= 0:
            original = pair[0]
            predicted = pair[1]
            for j in range(n):
                paired[j] = every[j] | (barred * ((labels[j] != original) & (labels[j] != predicted)))
        for step in range(2):  # first the likeliest references, then all that remain in doubt
            limit, pair_limit = _worst(squares[row], pair, scale, shift)
            if step == 0:
                limit = min(limit, _seed_limit(every, least, k))
                pair_limit = min(pair_limit, _seed_limit(paired, least, k)) if pair[0] >= 0 else pair_limit
            count = _collect(every, paired, limit, pair_limit, marks, queue[0, used:])
            done[at] = count <= patience
            if not done[at]:
                _copy(before[0], squares[row])
                _copy(before[1], indices[row])
                count = 0
                break
            for i in range(used, used + count):
                j = queue[0, i]
                queue[1, i], every[j], paired[j] = every[j], barred, barred
            if step == 0:
                _offer(queue, used, used + count, n, query, references, four)
        heads[at], tails[at] = used, used + count
        used += count
        if used >= capacity or at == stop - 1:
            spans = 1 + min(block.nbytes // cache_bytes, used // (8 * (at + 1 - first)))
            for span in range(1, spans + 1):
                for i in range(first, at + 1):
                    query = points[rows[i]], pairs[rows[i]], squares[rows[i]], indices[rows[i]]
                    heads[i] = _offer(queue, heads[i], tails[i], n * span // spans, query, references, four)
            first = at + 1
            used = 0
