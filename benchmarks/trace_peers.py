"""The peers' hull projection, and a report of the kernels that the peers run on."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from scipy.linalg import solve_triangular
from scipy.optimize import nnls
from threadpoolctl import threadpool_info, threadpool_limits


def print_kernels():
    kernels = {pool["architecture"] for pool in threadpool_info() if pool["internal_api"] == "openblas"}
    print(
        f"{torch.get_num_threads()} threads; OpenBLAS kernels (set by OPENBLAS_CORETYPE): {sorted(kernels)}"
    )


def nnls_projection(point, vertices):
    """The distance and weights from the Gram matrix and SciPy's NNLS on its Cholesky factor."""
    offsets = vertices - point
    gram = (offsets @ offsets.T).astype(np.float64)
    system = gram / max(gram.diagonal().mean(), 1e-30) + 1
    for ridge in (1e-10, 1e-6, 1e-4):  # a float32 Gram matrix of dependent vertices is slightly indefinite
        try:
            lower = np.linalg.cholesky(system + ridge * np.eye(len(gram)))
            break
        except np.linalg.LinAlgError:
            continue
    u = nnls(lower.T, solve_triangular(lower, np.ones(len(gram)), lower=True, check_finite=False))[0]
    weights = (u / u.sum()).astype(np.float32)
    return np.linalg.norm(weights @ offsets), weights


def nnls_projections(points, vertices):
    """`nnls_projection` of each point i onto vertices(i), one point per core at a time."""
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = list(pool.map(lambda i: nnls_projection(points[i], vertices(i)), range(len(points))))
    return np.array([distance for distance, _ in found]), np.array([weights for _, weights in found])
