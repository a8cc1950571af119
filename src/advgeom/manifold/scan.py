"""The kernel of the neighbour search: measure exactly every reference that its lower bound leaves in doubt.

Each list of neighbours is a max-heap ordered by (squared distance, index). Bounds are non-negative
floats compared by their bits as integers, which keeps the loops over them vectorised.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray

from advgeom.core.kernels import kernel

BARRED = 0x7FFFFFFF  # above the bits of every float: a reference that may not join a list
STRIDE = 32  # bounds that are passed over at once if none of them is wanted


@kernel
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
            square, index = s[size], i[size]
            s[size], i[size] = s[0], i[0]
            _sift(s, i, size, square, index)


@kernel
def merge(squares: ndarray, indices: ndarray, lists: ndarray, offered: ndarray, references: ndarray) -> None:
    """Offer heap lists[i] the reference references[i], at the squared distance offered[i]."""
    for i in range(len(lists)):
        s, j = squares[lists[i]], indices[lists[i]]
        if offered[i] < s[0] or (offered[i] == s[0] and references[i] < j[0]):
            _sift(s, j, len(s), offered[i], np.int64(references[i]))


@kernel
def _seed_limit(bounds: ndarray, least: ndarray, k: int) -> int:
    """A value that k bounds, and few more, do not exceed: the k-th smallest of the groups' minima."""
    groups = len(least)
    least[:] = BARRED
    for start in range(0, len(bounds), groups):
        part = bounds[start : start + groups]
        for j in range(len(part)):
            least[j] = min(least[j], part[j])
    low, high = 0, BARRED - 1
    while high - low > 1024:
        middle, count = np.int32((low + high) // 2), 0
        for j in range(groups):
            count += least[j] <= middle
        low, high = (low, int(middle)) if count >= k else (int(middle), high)
    return high


@kernel
def _collect(bounds: ndarray, limit: int, pair_limit: int, marks: ndarray, found: ndarray) -> int:
    """List the references whose bound is within either list's limit, and return how many there are."""
    every, paired, count = bounds[0], bounds[1], 0
    if pair_limit < 0:
        for j in range(len(marks)):
            marks[j] = every[j] <= np.int32(limit)
    else:
        for j in range(len(marks)):
            marks[j] = (every[j] <= np.int32(limit)) | (paired[j] <= np.int32(pair_limit))
    words = marks.view(np.uint64)
    for w in range(0, len(words), STRIDE // 8):
        if words[w] | words[w + 1] | words[w + 2] | words[w + 3]:
            mask = np.int64(0)
            for i in range(4):  # the product gathers eight bytes' lowest bits in its top byte
                mask |= np.int64((words[w + i] * np.uint64(0x0102040810204080)) >> np.uint64(56)) << 8 * i
            while mask:
                found[count] = 8 * w + trailing_zeros(mask)  # type: ignore[call-arg]
                count, mask = count + 1, mask & (mask - 1)
    return count


@kernel
def _measure(query: ndarray, block: ndarray, rows: ndarray) -> tuple[float, float, float, float]:
    """Squared distances to four rows, in double precision. Four streams hide the memory's latency."""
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
def _bound(products: ndarray, own: ndarray, terms: ndarray, bounds: ndarray) -> None:
    """The bound of `Sketch` for one query. `products` holds float32, or the bits of bfloat16."""
    square, length, rest = own[0], own[1], own[2]
    squares, lengths, rests = terms[0], terms[1], terms[2]
    coarse, zero, two = products.itemsize == 2, np.float32(0), np.float32(2)
    for j in range(len(products)):
        if coarse:
            product = np.uint32(np.uint32(products[j]) << 16).view(np.float32)
            product += abs(product) * np.float32(1 / 255)
        else:
            product = np.float32(products[j])
        bound = square + squares[j] - two * (product + length * lengths[j] + rest * rests[j])
        bounds[j] = np.float32(bound if bound > zero else zero).view(np.int32)  # NaN becomes 0 as well


@kernel
def _worst(squares: ndarray, pair: ndarray, scale: float) -> tuple[np.int32, np.int32]:
    """The bound above which a reference cannot join each of a query's lists; -1 for no list."""
    second = np.float32(squares[-1, 0] * scale).view(np.int32) if pair[0] >= 0 else np.int32(-1)
    return np.float32(squares[0, 0] * scale).view(np.int32), second


@kernel
def _offer(
    queue: ndarray, at: int, end: int, edge: int, query: tuple, references: tuple, four: ndarray
) -> int:
    """Measure the (reference, bound) in queue[:, at:end], up to reference `edge`. Returns the next `at`."""
    point, pair, squares, indices = query
    block, labels, offset, scale = references
    while at < end and queue[0, at] < edge:
        (limit, pair_limit), size = _worst(squares, pair, scale), 0
        while at < end and size < 4:
            j, bound = queue[0, at], queue[1, at]
            if bound <= limit or (bound <= pair_limit and (labels[j] == pair[0] or labels[j] == pair[1])):
                four[size:] = j
                size += 1
            at += 1
        if size == 0:
            break
        measured = _measure(point, block, four)
        for i in range(size):
            square, index, label = measured[i], offset + four[i], labels[four[i]]
            for which in range(2 if pair[0] >= 0 and (label == pair[0] or label == pair[1]) else 1):
                if square < squares[which, 0] or (square == squares[which, 0] and index < indices[which, 0]):
                    _sift(squares[which], indices[which], squares.shape[1], square, index)
    return at


@kernel
def _copy(source: ndarray, target: ndarray) -> None:
    for i in range(len(source)):
        for j in range(source.shape[1]):
            target[i, j] = source[i, j]


@kernel
def scan(
    start: int,
    stop: int,
    rows: ndarray,
    sketched: tuple,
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
    products, own, terms = sketched
    points, pairs, squares, indices = queries
    block, labels, _, scale = references
    n, k = len(block), squares.shape[2]
    bounds = np.full((2, -(-n // STRIDE) * STRIDE), BARRED, np.int32)
    every, paired, marks = bounds[0], bounds[1], np.empty(bounds.shape[1], np.uint8)
    least, four = np.empty(64 * (k // 16 + 1), np.int32), np.empty(4, np.int64)
    queue = np.empty((2, min(capacity, (stop - start) * n) + n), np.int32)
    heads, tails = np.empty(stop, np.int64), np.empty(stop, np.int64)
    first, used = start, 0
    for at in range(start, stop):
        row, pair = rows[at], pairs[rows[at]]
        query, before = (
            (points[row], pair, squares[row], indices[row]),
            (squares[row].copy(), indices[row].copy()),
        )
        _bound(products[at], own[at], terms, every)
        if pair[0] >= 0:
            original, predicted = pair[0], pair[1]
            for j in range(n):
                paired[j] = every[j] | (BARRED * ((labels[j] != original) & (labels[j] != predicted)))
        for step in range(2):
            limit, pair_limit = _worst(squares[row], pair, scale)
            if step == 0:
                limit = min(limit, _seed_limit(every, least, k))
                pair_limit = min(pair_limit, _seed_limit(paired, least, k)) if pair[0] >= 0 else pair_limit
            count = _collect(bounds, limit, pair_limit, marks, queue[0, used:])
            done[at] = count <= patience
            if not done[at]:
                _copy(before[0], squares[row])
                _copy(before[1], indices[row])
                count = 0
                break
            for i in range(used, used + count):
                j = queue[0, i]
                queue[1, i], every[j], paired[j] = every[j], BARRED, BARRED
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
            first, used = at + 1, 0
