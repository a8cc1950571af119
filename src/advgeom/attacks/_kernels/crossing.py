"""`crossing.cross` on the CPU: Newton's method on each row's piecewise linear path, inside a bracket."""

import numpy as np
from numpy import ndarray

from advgeom.core.kernels import kernel

MOST_ITERATIONS = 60  # of which Newton's method usually needs under ten


@kernel
def cross_rows(
    start: int,
    stop: int,
    base: ndarray,
    direction: ndarray,
    threshold: ndarray,
    normal: ndarray,
    offset: ndarray,
    low: ndarray,
    high: ndarray,
    furthest: ndarray,
    result: ndarray,
) -> None:
    """Write rows `start` to `stop` of `cross` into `result`.

    Each iteration evaluates the path at t, along with the height normal . p and its slope in t, to which
    only features that are neither clipped nor thresholded add.
    """
    real = base.dtype.type
    tolerance = 16 * np.finfo(base.dtype).eps
    for i in range(start, stop):
        b, v, g, lo, hi, p, cut = base[i], direction[i], normal[i], low[i], high[i], result[i], threshold[i]
        t, near, far, bracketed = 0.0, 0.0, float(furthest[i]), False
        for _ in range(MOST_ITERATIONS):
            height, slope, at = real(0), real(0), real(t)
            for j in range(len(b)):
                moved = b[j] + at * v[j]
                shrunk = moved - min(max(moved, -cut), cut)
                p[j] = min(max(shrunk, lo[j]), hi[j])
                height += g[j] * p[j]
                ahead = (shrunk < hi[j]) if v[j] > 0 else (shrunk > lo[j])
                slope += g[j] * v[j] if ahead & (p[j] == shrunk) & (abs(moved) >= cut) else real(0)
            gap = offset[i] - height
            if gap > 0:
                near = t
            else:
                far, bracketed = t, True
            if abs(gap) <= tolerance * abs(offset[i]) or not far - near > tolerance * far:
                break
            newton = t + gap / slope if slope > 0 else far
            safe = (near + far) / 2 if bracketed else far
            t = newton if near < newton < far else safe
