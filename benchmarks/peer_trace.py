"""The trace put together from forward hooks, FAISS's flat search and SciPy's NNLS."""

from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import torch
from scipy.linalg import solve_triangular
from scipy.optimize import nnls
from threadpoolctl import ThreadpoolController

LIBRARIES = ThreadpoolController()


@torch.no_grad()
def hooked(model, x, names):
    """All layers' activations from one pass."""
    out, hooks = {"input": x.flatten(1).numpy()}, []

    def store(name, value):
        rows = out.setdefault(name, np.empty((len(x), value[0].numel()), np.float32))
        rows[start : start + len(value)] = value.flatten(1)

    for name in set(names) - {"input"}:
        module = model.get_submodule(name)
        hooks.append(module.register_forward_hook(lambda _, __, value, name=name: store(name, value)))
    for start in range(0, len(x), 256):
        model(x[start : start + 256])
    for hook in hooks:
        hook.remove()
    return out


def by_class(points, table, members, pairs, k):
    """Each point's k nearest rows of `table` in each of its two classes: distances and indices, (n, 2, k)."""
    distances, indices = np.empty((len(points), 2, k), np.float32), np.empty((len(points), 2, k), np.int64)
    for label, rows in enumerate(members):
        at, side = np.nonzero(pairs == label)
        if len(at):
            distances[at, side], found = faiss.knn(points[at], table[rows], k)
            indices[at, side] = rows[found]
    return distances, indices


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
    with LIBRARIES.limit(limits=1, user_api="blas"), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = list(pool.map(lambda i: nnls_projection(points[i], vertices(i)), range(len(points))))
    return np.array([distance for distance, _ in found]), np.array([weights for _, weights in found])


def measures(queries, references, pairs, y, k):
    """The ratio and the two distances, each (n, layers), from the activations that `hooked` returns."""
    inputs, members = references["input"], [np.flatnonzero(y == label) for label in range(y.max() + 1)]
    ratios, images = [], []
    for name, table in references.items():
        points = queries[name]
        distances = by_class(points, table, members, pairs, k)[0].reshape(len(points), 2 * k)
        ratios.append((distances.argsort(1)[:, :k] < k).mean(1))
        nearest = faiss.knn(points, table, k)[1]
        weights = nnls_projections(points, lambda i, table=table, nearest=nearest: table[nearest[i]])[1]
        images += [w[w > 0] @ inputs[rows[w > 0]] for w, rows in zip(weights, nearest, strict=True)]
    images = np.stack(images)
    nearest = by_class(images, inputs, members, np.tile(pairs, (len(references), 1)), k)[1]
    distances = [
        nnls_projections(images, lambda i, side=side: inputs[nearest[i, side]])[0] for side in (0, 1)
    ]
    return [np.reshape(measure, (len(references), -1)).T for measure in (ratios, *distances)]


def distinct(path):
    """The layers of a trace, less those that only pass values on: both sides skip them."""
    kinds = zip(path.layers, path.settings["kinds"], strict=True)
    return [name for name, kind in kinds if kind not in ("Flatten", "Dropout")]
