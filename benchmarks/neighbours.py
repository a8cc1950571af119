"""`manifold.neighbours` against FAISS's flat search and a plain matrix product, on a model's activations.

python benchmarks/neighbours.py mnist-conv.safetensors --layers input conv1 relu1 --noise 784
"""

import faiss
import numpy as np
import torch
from trace_common import activations, best_times, load, parser
from trace_peers import print_kernels

from advgeom.manifold import neighbours


def product_and_top_k(queries, reference, k):
    squares = torch.from_numpy(np.einsum("ij,ij->i", reference, reference))
    return (
        torch.add(squares, torch.from_numpy(queries @ reference.T), alpha=-2)
        .topk(k, largest=False)[1]
        .numpy()
    )


def compare(name, queries, reference, k, repeats):
    neighbours(queries[:2], reference[:k], k)  # compiles the kernels
    times, (ours, theirs, _) = best_times(
        [
            lambda: neighbours(queries, reference, k)[1].numpy(),
            lambda: faiss.knn(queries, reference, k)[1],
            lambda: product_and_top_k(queries, reference, k),
        ],
        repeats,
    )
    differing = [i for i in range(len(queries)) if set(ours[i]) != set(theirs[i])]
    for i in differing:  # double precision decides who is right
        mine, other = (
            np.linalg.norm(reference[j[i]] - queries[i].astype(float), axis=1) for j in (ours, theirs)
        )
        assert mine.max() <= other.max(), f"FAISS found a nearer neighbour for query {i}"
    print(
        f"{name:8} {reference.shape[1]:6} features: advgeom {times[0]:.3f} s, FAISS {times[1]:.3f} s "
        f"({times[1] / times[0]:.1f}x), NumPy {times[2]:.3f} s ({times[2] / times[0]:.1f}x); "
        f"FAISS's rounding changes a neighbour of {len(differing)} queries"
    )


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument(
        "--noise", type=int, nargs="*", default=[], help="widths of Gaussian noise to search"
    )
    options = arguments.parse_args()
    print_kernels()
    model, data, adv = load(options)
    for layer in options.layers or []:
        points = (activations(model, x, layer) for x in (adv.examples, data.x_train))
        compare(layer, *points, options.k, options.repeats)
    for d in options.noise:
        points = (
            np.random.default_rng(n).standard_normal((n, d), np.float32) for n in (options.examples, 60_000)
        )
        compare("noise", *points, options.k, options.repeats)
