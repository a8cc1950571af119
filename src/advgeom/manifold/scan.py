"""The kernel of the neighbour search: measure exactly every reference that its lower bound leaves in doubt.

Each list of neighbours is a max-heap ordered by (squared distance, index). Bounds are non-negative
floats compared by their bits as integers, which keeps the loops over them vectorised.
"""

import numpy as np
from numpy import ndarray

from advgeom.core.kernels import kernel

BARRED = 0x7FFFFFFF  # above the bits of every float: a reference that may not join a list
STRIDE = 32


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
def _seed_limit(bounds: ndarray, least: ndarray, k: int) -> int:
    """A value that at least k bounds, and few more, do not exceed: the k-th smallest of the groups' minima."""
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
def _collect(bounds: ndarray, above: int, limit: int, found: ndarray) -> int:
    """List the positions with above < bound <= limit, and return how many there are."""
    count, first, width = 0, np.int32(above + 1), np.uint32(max(limit - above, 0))
    for start in range(0, len(bounds), STRIDE):
        part, hits = bounds[start : start + STRIDE], np.uint32(0)
        for j in range(STRIDE):
            hits = np.uint32(hits | np.uint32(np.uint32(part[j] - first) < width) << np.uint32(j))
        while hits:
            lowest = np.uint32(hits & -hits)
            found[count] = start + (np.float32(lowest).view(np.int32) >> 23) - 127
            count += 1
            hits = np.uint32(hits ^ lowest)
    return count


@kernel
def _measure(query: ndarray, block: ndarray, rows: ndarray, known: ndarray) -> None:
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
    known[rows[0]], known[rows[1]], known[rows[2]], known[rows[3]] = sa, sb, sc, sd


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
def scan(
    start: int,
    stop: int,
    rows: ndarray,
    products: ndarray,
    own: ndarray,
    terms: ndarray,
    scale: float,
    patience: int,
    queries: ndarray,
    pairs: ndarray,
    block: ndarray,
    labels: ndarray,
    offset: int,
    squares: ndarray,
    indices: ndarray,
    done: ndarray,
) -> None:
    """Merge `block` into the lists of queries[rows[start:stop]].

    List 0 admits every reference; list 1 admits those whose label is in the query's pair. The
    likeliest references are measured first, and then all that could still beat the list's worst.
    A query with more than `patience` of those is left as it was, with `done` false.
    """
    n, lists, k = len(block), squares.shape[1], squares.shape[2]
    bounds = np.full((lists, -(-n // STRIDE) * STRIDE), BARRED, np.int32)
    least = np.empty(64 * (k // 16 + 1), np.int32)
    found, four = np.empty(n, np.int64), np.empty(4, np.int64)
    known, known_for = np.empty(n), np.full(n, -1, np.int32)
    for at in range(start, stop):
        row = rows[at]
        _bound(products[at], own[at], terms, bounds[0])
        wanted = lists if lists == 1 or pairs[row, 0] >= 0 else 1
        if wanted > 1:
            first, second, source, target = pairs[row, 0], pairs[row, 1], bounds[0], bounds[1]
            for j in range(n):
                barred = (labels[j] != first) & (labels[j] != second)
                target[j] = source[j] | (BARRED * barred)
        best, who = squares[row].copy(), indices[row].copy()
        done[at] = True
        for step in range(2 * wanted):
            bound, s, i = bounds[step // 2], best[step // 2], who[step // 2]
            worst = np.float32(s[0] * scale).view(np.int32)
            if step % 2 == 0:
                seeds = min(worst, _seed_limit(bound, least, k))
                count = _collect(bound, -1, seeds, found)
            else:
                count = _collect(bound, seeds, worst, found)
            if count > patience:
                done[at] = False
                break
            ahead = 0
            for position in range(count):
                j = found[position]
                if bound[j] > worst:
                    continue
                if known_for[j] != at:
                    four[:] = j
                    ahead, size = max(ahead, position), 0
                    while ahead < count and size < 4:
                        other = found[ahead]
                        if bound[other] <= worst and known_for[other] != at:
                            four[size], known_for[other] = other, at
                            size += 1
                        ahead += 1
                    _measure(queries[row], block, four, known)
                if known[j] < s[0] or (known[j] == s[0] and offset + j < i[0]):
                    _sift(s, i, k, known[j], offset + j)
                    worst = np.float32(s[0] * scale).view(np.int32)
        if done[at]:
            for which in range(wanted):
                for j in range(k):
                    squares[row, which, j], indices[row, which, j] = best[which, j], who[which, j]
