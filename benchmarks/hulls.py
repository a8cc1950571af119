"""`manifold.project` against a Gram matrix and SciPy's NNLS, on the neighbours of a model's activations.

python benchmarks/hulls.py mnist-conv.safetensors --examples 500 --layers input relu1 relu2
"""

import numpy as np
from trace_common import activations, best_times, load, parser
from trace_peers import nnls_projections, print_kernels

from advgeom.manifold import neighbours, project


def compare(name, points, vertices, repeats):
    project(points[:1], vertices[:1])  # compiles the kernel
    times, ((ours, weights), (theirs, _)) = best_times(
        [lambda: project(points, vertices), lambda: nnls_projections(points, vertices.__getitem__)], repeats
    )
    excess = (ours.numpy() - theirs) / np.linalg.norm(vertices[:, 0] - points, axis=1)
    assert excess.max() < 1e-5, "NNLS found a nearer point"
    print(
        f"{name:8} {points.shape[1]:6} features: advgeom {1e6 * times[0] / len(points):.0f} us a hull, NNLS "
        f"{1e6 * times[1] / len(points):.0f} us ({times[1] / times[0]:.1f}x); distances differ by at most "
        f"{np.abs(excess).max():.0e} of the nearest vertex's; {(weights > 0).sum() / len(points):.0f} weights"
    )


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print_kernels()
    model, data, adv = load(options)
    for layer in options.layers or ["input"]:
        points, reference = (activations(model, x, layer) for x in (adv.examples, data.x_train))
        compare(
            layer, points, reference[neighbours(points, reference, options.k)[1].numpy()], options.repeats
        )
