"""Neighbours, hulls and the trace beside FAISS and SciPy. The queries are Linf PGD examples."""

import time
from functools import cache, partial

import faiss
import numpy as np
import peer_trace as peers
import subjects
import torch
from harness import Row, beside_passes, case, timed
from passes import resident

import advgeom as ag

BUDGETS = {"tiny": 0.2, "mnist": 0.2, "fashion": 0.05, "table": 0.1, "transformer": 0.05, "vgg": 0.03}


@cache
def examples(name, n):
    data, method = subjects.data(name), ag.attacks.PGD(BUDGETS[name], steps=3 if name == "vgg" else 20)
    return ag.attack(subjects.model(name), data.x_test[:n], data.y_test[:n], method)


def points(key, n):
    """Queries and references: one layer's activations, as MODEL:LAYER, or Gaussian noise."""
    name, _, layer = key.partition(":")
    if name in ("tiny", "noise"):
        sizes = (n, 200 if name == "tiny" else 60_000)
        return [np.random.default_rng(m).standard_normal((m, int(layer or 16)), np.float32) for m in sizes]
    model, inputs = subjects.model(name), (examples(name, 1000).examples[:n], subjects.data(name).x_train)
    if name != "transformer" and layer != "input":
        model = model[: list(dict(model.named_children())).index(layer) + 1]
    return [peers.hooked(model, x, [layer])[layer] for x in inputs]


def layers(name, names):
    return {f"{name}:{layer}": [] for layer in names.split()}


@case(
    "neighbours",
    {"tiny": [4, 5]}
    | layers("mnist", "input relu2")
    | layers("fashion", "input conv1 relu1")
    | layers("table", "relu2")
    | layers("noise", "784"),
    layers("mnist", "conv1 relu1 conv2") | layers("noise", "128") | layers("transformer", "blocks.2"),
)
def neighbours(key, n=1000, k=100):
    queries, reference = points(key, n)
    ag.manifold.neighbours(queries[:2], reference[:k], k)
    seconds, (_, mine) = timed(partial(ag.manifold.neighbours, queries, reference, k), 1)
    spent, (_, theirs) = timed(partial(faiss.knn, queries, reference, k), 1)
    differing = [i for i in range(n) if set(mine[i].tolist()) != set(theirs[i])]
    for i in differing:  # double precision decides who is right
        a, b = (np.linalg.norm(reference[j[i]] - queries[i].astype(float), axis=1) for j in (mine, theirs))
        assert a.max() <= b.max(), f"FAISS found a nearer neighbour for query {i}"
    size = f"{n:,} in {len(reference):,} x {reference.shape[1]:,}"
    yield Row(size, seconds, "FAISS", spent, f"it errs on {len(differing)}" if differing else "same")


@case(
    "project",
    {"tiny": [4, 5]} | layers("fashion", "input relu1"),
    layers("mnist", "input conv1 relu1 relu2 logits"),
)
def project(key, n=500, k=100):
    queries, reference = points(key, n)
    vertices = reference[ag.manifold.neighbours(queries, reference, k)[1].numpy()]
    ag.manifold.project(queries[:1], vertices[:1])
    seconds, (mine, _) = timed(partial(ag.manifold.project, queries, vertices))
    spent, (theirs, _) = timed(partial(peers.nnls_projections, queries, vertices.__getitem__))
    excess = (mine.numpy() - theirs) / np.linalg.norm(vertices[:, 0] - queries, axis=1)
    assert excess.max() < 1e-5, "NNLS found a nearer point"
    yield Row(f"{n} of {k} x {queries.shape[1]:,}", seconds, "NNLS", spent, f"within {abs(excess).max():.0e}")


@case(
    "trace",
    {
        "tiny": [4, 200, 5],
        "fashion": [500, 30_000],
        "table": [1000, 40_000],
        "transformer": [200, 10_000, 100, ["input", "embed", "blocks.0", "blocks.1", "blocks.2", "head"]],
    },
    {"mnist": [1000, 60_000]},
)
def trace(name, n, references, k=100, layers=None):
    model, data, adv = subjects.model(name), subjects.data(name), examples(name, n)
    rows = torch.linspace(0, len(data.y_train) - 1, references).long()
    x, y, found, labels = (
        data.x_train[rows],
        data.y_train[rows],
        adv.examples[adv.success],
        adv.labels[adv.success],
    )
    pairs = torch.stack([labels, adv.predicted[adv.success]], 1).numpy()
    ours = partial(ag.trace, model, found, labels=labels, layers=layers)
    few = y.argsort()[:: references // 200]
    names = peers.distinct(ours(reference=(x[few], y[few]), k=2))
    seconds, path = timed(partial(ours, reference=(x, y), k=k))
    spent, theirs = timed(
        lambda: peers.measures(*(peers.hooked(model, v, names) for v in (found, x)), pairs, y.numpy(), k)
    )
    mine = torch.stack([path.ratio, path.distance_original, path.distance_predicted])
    # At the logits, the weights of a projection need not be unique.
    agree = abs(mine[..., [path.layers.index(layer) for layer in names]].numpy() - theirs)[..., :-1] < 1e-3
    size = f"{n:,} inputs, {references:,} references, {len(names)} layers"
    yield Row(
        size, seconds, "hooks, FAISS, NNLS", spent, f"{len(found):,} examples; {agree.mean():.1%} agree"
    )


@case("entanglement", {"tiny": [4], "fashion": [500]})
def entanglement(name, n):
    model, data, adv = subjects.model(name), subjects.data(name), examples(name, n)
    reference = data.x_train[:2000], data.y_train[:2000]
    yield beside_passes(f"{n} inputs", partial(ag.manifold.entanglement, model, adv, reference=reference))


def shifted(data, n):
    """Batches of the training images, moved by a further pixel each time that they run out."""
    for rows in torch.arange(n).split(1000):
        lap, rows = int(rows[0]) // len(data.y_train), rows % len(data.y_train)
        yield data.x_train[rows].roll(((lap + 1) % 3 - 1, (lap // 3 + 1) % 3 - 1), (2, 3)), data.y_train[rows]


@case("trace-memory", long={"vgg": [1000], "mnist:30000": [200], "mnist:300000": [200]})
def memory(key, n):
    """Every layer. The peak is the whole process's, so run one at a time. MNIST's references stay on disk."""
    name, _, streamed = key.partition(":")
    data, adv = subjects.data(name), examples(name, n)
    reference = shifted(data, int(streamed)) if streamed else (data.x_train, data.y_train)
    before, start = resident("VmRSS"), time.perf_counter()
    path = ag.trace(subjects.model(name), adv, reference=reference)
    note = f"peak {resident():.2f} GB, {before:.2f} before"
    yield Row(
        f"{int(path.traced.sum()):,} in {path.settings['references']:,}",
        time.perf_counter() - start,
        note=note,
    )
