"""The kernel of the hull projection: an active-set method that computes few entries of the Gram matrix.

With a_i = v_i - x and G = A A^T, the nearest point has weights u / sum(u), where u >= 0 minimises
u^T (G / s + 1 1^T) u / 2 - sum(u) for any s > 0. Lawson and Hanson's method solves that on a working set of
vertices. A sweep over the others then admits those with a_i.r < r.r, where r = sum_i w_i a_i; when there
are none, the projection is optimal. All sums are in double precision.
"""

import math

import numpy as np
from numpy import ndarray

from advgeom.core.kernels import kernel, subroutine

ADMITTED = 8  # vertices that join the working set at a time; more saves sweeps but computes more of G
TOLERANCE = 1e-13  # a smaller relative gain from a vertex is rounding error


@subroutine
def _four(table: ndarray, order: ndarray, at: int, size: int) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """Return four vertices from position `at` on. The last one repeats where they run out."""
    last = size - 1
    return (
        table[order[at]],
        table[order[min(at + 1, last)]],
        table[order[min(at + 2, last)]],
        table[order[min(at + 3, last)]],
    )


@subroutine
def _extend(point: ndarray, table: ndarray, order: ndarray, old: int, size: int, gram: ndarray) -> None:
    """Fill in rows and columns old:size of the Gram matrix, four by four."""
    for row in range(old, size, 4):
        a0, a1, a2, a3 = _four(table, order, row, size)
        for column in range(0, min(row + 4, size), 4):
            b0, b1, b2, b3 = _four(table, order, column, size)
            s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = u0 = u1 = u2 = u3 = v0 = v1 = v2 = v3 = 0.0
            for j in range(len(point)):
                x = np.float64(point[j])
                s, t, u, v = a0[j] - x, a1[j] - x, a2[j] - x, a3[j] - x
                c0, c1, c2, c3 = b0[j] - x, b1[j] - x, b2[j] - x, b3[j] - x
                s0, s1, s2, s3 = s0 + s * c0, s1 + s * c1, s2 + s * c2, s3 + s * c3
                t0, t1, t2, t3 = t0 + t * c0, t1 + t * c1, t2 + t * c2, t3 + t * c3
                u0, u1, u2, u3 = u0 + u * c0, u1 + u * c1, u2 + u * c2, u3 + u * c3
                v0, v1, v2, v3 = v0 + v * c0, v1 + v * c1, v2 + v * c2, v3 + v * c3
            sums = s0, s1, s2, s3, t0, t1, t2, t3, u0, u1, u2, u3, v0, v1, v2, v3
            for j in range(16):
                gram[row + j // 4, column + j % 4] = gram[column + j % 4, row + j // 4] = sums[j]


@subroutine
def _sweep(
    point: ndarray, residual: ndarray, table: ndarray, order: ndarray, size: int, out: ndarray
) -> None:
    """Write a_i.r to `out` for the vertices outside the working set."""
    for at in range(size, len(order), 4):
        a0, a1, a2, a3 = _four(table, order, at, len(order))
        s0 = s1 = s2 = s3 = 0.0
        for j in range(len(point)):
            x, r = np.float64(point[j]), residual[j]
            s0, s1 = s0 + (a0[j] - x) * r, s1 + (a1[j] - x) * r
            s2, s3 = s2 + (a2[j] - x) * r, s3 + (a3[j] - x) * r
        out[at], out[at + 1], out[at + 2], out[at + 3] = s0, s1, s2, s3


@subroutine
def _factor(gram: ndarray, unit: float, active: ndarray, at: int, lower: ndarray, forward: ndarray) -> bool:
    """Add row `at` to the Cholesky factor L and to L^-1 1. Return whether that vertex is independent."""
    row = lower[at]
    products = gram[active[at]]
    pivot = diagonal = products[active[at]] * unit + 1
    remainder = 1.0
    for i in range(at):
        value = products[active[i]] * unit + 1
        for j in range(i):
            value -= row[j] * lower[i, j]
        row[i] = value * lower[i, i]
        pivot -= row[i] * row[i]
        remainder -= row[i] * forward[i]
    row[at] = 1 / math.sqrt(max(pivot, 1e-15 * diagonal))  # the diagonal is stored inverted
    forward[at] = remainder * row[at]
    return pivot > 1e-15 * diagonal


@subroutine
def _solve(
    gram: ndarray,
    unit: float,
    size: int,
    u: ndarray,
    active: ndarray,
    count: int,
    lower: ndarray,
    work: ndarray,
) -> int:
    """Run Lawson and Hanson's method on the working set, and return the new count of active vertices."""
    forward = work[0]
    trial = work[1]
    gain = work[2]
    for _ in range(10 * size):
        gain[:size] = 1.0
        for i in range(count):
            weight = u[active[i]]
            products = gram[active[i]]
            for j in range(size):
                gain[j] -= weight * (products[j] * unit + 1)
        while True:
            best = -1
            most = TOLERANCE
            for j in range(size):
                if gain[j] > most and u[j] == 0:
                    best = j
                    most = gain[j]
            if best < 0:
                return count
            active[count], gain[best] = best, 0.0
            if _factor(gram, unit, active, count, lower, forward) and forward[count] > 0:
                break
        count += 1
        while True:
            for i in range(count):
                trial[i] = forward[i]
            step = 1.0
            blocking = -1
            for i in range(count - 1, -1, -1):
                value = trial[i] = trial[i] * lower[i, i]
                for j in range(i):
                    trial[j] -= value * lower[i, j]
                if value <= 0 and u[active[i]] <= step * (u[active[i]] - value):
                    step = u[active[i]] / max(u[active[i]] - value, 1e-300)
                    blocking = i
            remaining = 0
            for i in range(count):
                vertex = active[i]
                u[vertex] = 0.0 if i == blocking else max(u[vertex] + step * (trial[i] - u[vertex]), 0.0)
                if u[vertex] > 0:
                    active[remaining] = vertex
                    if remaining < i:
                        _factor(gram, unit, active, remaining, lower, forward)
                    remaining += 1
            if remaining == count:
                break
            count = remaining
    return count


@subroutine
def _grown(matrix: ndarray, size: int) -> ndarray:
    """Return a larger square matrix with this one in its corner."""
    larger = np.empty((size, size))
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            larger[i, j] = matrix[i, j]
    return larger


@kernel
def project_rows(
    start: int,
    stop: int,
    points: ndarray,
    table: ndarray,
    indices: ndarray,
    distances: ndarray,
    weights: ndarray,
) -> None:
    """Project points[i] onto the hull of table[indices[i]]. The distance is NaN if a value is not finite."""
    k, d = indices.shape[1], points.shape[1]
    gram = np.empty((64, 64))
    lower = np.empty((64, 64))
    order = np.empty(k, np.int64)
    slots = np.empty(k, np.int64)
    active = np.empty(k + 1, np.int64)
    u = np.empty(k)
    slopes = np.empty(k + 4)
    work = np.empty((3, k + 1))
    residual = np.empty(d)
    for row in range(start, stop):
        point = points[row]
        for i in range(k):
            order[i], slots[i], u[i] = indices[row, i], i, 0.0
        old = 0
        size = min(k, ADMITTED)
        count = 0
        unit = 0.0
        total = 1.0
        square = 0.0
        check = 0.0
        while size > old:
            if size + 4 > len(gram):
                gram = _grown(gram, 2 * size)
                lower = _grown(lower, 2 * size)
            _extend(point, table, order, old, size, gram)
            nearest = math.inf
            for i in range(size):
                check += gram[i, i]
                nearest = min(nearest, gram[i, i]) if gram[i, i] > 0 else nearest
            if old == 0 or nearest * unit < 1e-2:  # s is about the nearest vertex's squared distance
                unit = 1 / nearest
                count = 0
                u[:size] = 0.0
            count = _solve(gram, unit, size, u, active, count, lower, work)
            total = 0.0
            square = 0.0
            for i in range(count):
                total += u[active[i]]
            residual[:] = 0.0
            for i in range(count):
                vertex = table[order[active[i]]]
                weight = u[active[i]] / total
                for j in range(d):
                    residual[j] += weight * (vertex[j] - np.float64(point[j]))
            for j in range(d):
                square += residual[j] * residual[j]
            _sweep(point, residual, table, order, size, slopes)
            for i in range(size, k):
                check += slopes[i]
            old = size
            while size < min(k, old + ADMITTED):
                best = size
                for i in range(size, k):
                    best = i if slopes[i] < slopes[best] else best
                if not (square - slopes[best]) * unit > TOLERANCE:
                    break
                order[size], order[best] = order[best], order[size]
                slots[size], slots[best] = slots[best], slots[size]
                slopes[best] = slopes[size]
                size += 1
        distances[row] = math.sqrt(square) if math.isfinite(check) else math.nan
        for i in range(k):
            weights[row, slots[i]] = u[i] / total
