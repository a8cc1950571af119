"""`trace` against forward hooks, FAISS's flat search and SciPy's NNLS computing the same measures.

python benchmarks/trace_speed.py mnist-conv.safetensors
"""

import faiss
import numpy as np
import torch
from trace_common import best_times, load, parser
from trace_peers import nnls_projections, print_kernels

import advgeom as ag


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


def peer(model, examples, pairs, x, y, names, k):
    """The ratio and the two distances, each (n, layers)."""
    references, queries = hooked(model, x, names), hooked(model, examples, names)
    inputs, members = references["input"], [np.flatnonzero(y == label) for label in range(y.max() + 1)]
    ratios, images = [], []
    for name in names:
        table, points = references.pop(name), queries[name]
        distances = by_class(points, table, members, pairs, k)[0].reshape(len(points), 2 * k)
        ratios.append((distances.argsort(1)[:, :k] < k).mean(1))
        nearest = faiss.knn(points, table, k)[1]
        weights = nnls_projections(points, lambda i, table=table, nearest=nearest: table[nearest[i]])[1]
        images += [w[w > 0] @ inputs[rows[w > 0]] for w, rows in zip(weights, nearest, strict=True)]
    images = np.stack(images)
    nearest = by_class(images, inputs, members, np.tile(pairs, (len(names), 1)), k)[1]
    distances = [
        nnls_projections(images, lambda i, side=side: inputs[nearest[i, side]])[0] for side in (0, 1)
    ]
    return [np.reshape(measure, (len(names), -1)).T for measure in (ratios, *distances)]


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print_kernels()
    model, data, adv = load(options)
    examples, labels = adv.examples[adv.success], adv.labels[adv.success]
    pairs = torch.stack([labels, adv.predicted[adv.success]], 1).numpy()

    def ours(n=None):
        reference = data.x_train[:n], data.y_train[:n]
        return ag.trace(
            model, examples[:n], labels=labels[:n], reference=reference, layers=options.layers, k=options.k
        )

    warm = ours(20 * options.k)  # compiles the kernels
    kinds = zip(warm.layers, warm.settings["kinds"], strict=True)
    names = [name for name, kind in kinds if kind not in ("Flatten", "Dropout")]  # the peer skips repeats too
    (mine,), (path,) = best_times([ours], options.repeats)
    arguments = model, examples, pairs, data.x_train, data.y_train.numpy(), names, options.k
    (theirs,), (measures,) = best_times([lambda: peer(*arguments)], options.repeats)
    print(
        f"{len(examples)} examples, {len(names)} layers: "
        f"advgeom {mine:.2f} s, peer {theirs:.2f} s ({theirs / mine:.1f}x)"
    )
    columns = [path.layers.index(name) for name in names]
    for name, values in zip(("ratio", "distance_original", "distance_predicted"), measures, strict=True):
        difference = np.abs(getattr(path, name)[:, columns].numpy() - values)
        print(f"{name}: share within 0.001 of the peer, by layer: {(difference < 1e-3).mean(0).round(3)}")
