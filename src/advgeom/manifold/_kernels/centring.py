"""The float32 codes of a `Sketch`."""

import numpy as np
from numpy import ndarray

from advgeom.core.kernels import kernel


@kernel
def centre_rows(
    start: int, stop: int, points: ndarray, centre: ndarray, scale: float, out: ndarray, squares: ndarray
) -> None:
    """Write (points - centre) scale to `out`, and each row's squared length to `squares`."""
    for row in range(start, stop):
        point = points[row]
        code = out[row]
        square = 0.0
        for j in range(len(centre)):
            code[j] = value = np.float32((point[j] - centre[j]) * scale)
            square += np.float64(value) ** 2
        squares[row] = square
