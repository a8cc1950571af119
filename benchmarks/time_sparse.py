"""The LCA beside plain PyTorch loops, SPAMS and scikit-learn, on held-out inputs."""

import time
from functools import partial

import numpy as np
import spams
import subjects
import torch
from harness import Row, case, fastest, timed
from torch.nn.functional import conv2d, conv_transpose2d, normalize

import advgeom as ag

STEPS, STEP = 75, 1 / 30
BATCHES = 1, 100, 1000
DICTIONARIES = (
    {"tiny": [1], "scenes-768": BATCHES, "mnist-768": BATCHES[1:2], "scenes-2560": [100]},
    dict.fromkeys(["scenes-2560:all", "mnist-768:all", "mnist-1568"], BATCHES),
)


def rounds(function, x, batch):
    """One batch, or at batch size 1 the first twenty inputs in turn."""
    return lambda: [function(part) for part in (x[:20].split(1) if batch == 1 else [x[:batch]])]


def with_gradient(function):
    def run(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).square().sum(), x)[0]

    return run


def kept_bytes(function, x, *fixed):
    """What autograd holds for the backward pass, apart from the dictionary's own tensors."""
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(x.clone().requires_grad_())
    return sum(size for address, size in sizes.items() if address not in [t.data_ptr() for t in fixed])


def against_loops(layer, loops, x, batches, *fixed):
    """Rows for the code and for the input's gradient, against each loop. Times are per call."""
    loop = next(iter(loops.values()))
    notes = (
        f"within {(layer(x[:20]) - loop(x[:20])).abs().max():.0e}",
        f"1/{kept_bytes(loop, x[:20], *fixed) / kept_bytes(layer, x[:20]):.0f} of the memory",
    )
    with_gradient(layer)(x[:1])
    for batch in batches:
        calls = 20 if batch == 1 else 1
        for what, wrap, note in zip(("", ", gradient"), (lambda f: f, with_gradient), notes, strict=True):
            seconds = timed(rounds(wrap(layer), x, batch))[0]
            for name, function in loops.items():
                spent = timed(rounds(wrap(function), x, batch))[0]
                yield Row(f"batch {batch:,}{what}", seconds / calls, name, spent / calls, note)


def training_step(layer, loops, x):
    """The row for the code with the weights' gradient, against the fastest loop."""
    layer.requires_grad_()

    def gradient(function):
        return lambda: torch.autograd.grad(function(x).square().sum(), layer.weight)[0]

    gradient(layer)()
    seconds, ours = timed(gradient(layer), 2)
    name, spent, theirs = fastest({name: gradient(loop) for name, loop in loops.items()}, 2)
    note = f"within {(ours - theirs).norm() / theirs.norm():.0e}, {layer(x).ne(0).float().mean():.0%} active"
    return Row(f"batch {len(x):,}, weights' gradient", seconds, name, spent, note)


@case("LCA", *DICTIONARIES)
def steps(name, *batches):
    """The dense loop has a ready Gram matrix. The thin one wins where neurons outnumber inputs twofold."""
    trained, x = subjects.dictionary(name.partition(":")[0])
    weight, threshold = trained.weight.detach(), trained.threshold
    lateral = weight @ weight.T - torch.eye(len(weight))

    def dense(x, weight=weight, lateral=lateral):
        drive = x @ weight.T
        u = torch.zeros_like(drive)
        for _ in range(STEPS):
            u = u + STEP * (drive - (u - threshold).relu() @ lateral - u)
        return (u - threshold).relu()

    def thin(x):
        u = x.new_zeros(len(x), len(weight))
        for _ in range(STEPS):
            code = (u - threshold).relu()
            u = u + STEP * ((x - code @ weight) @ weight.T + code - u)
        return (u - threshold).relu()

    layer = ag.LCA.from_weight(weight, threshold=threshold, steps=STEPS, step_size=STEP).requires_grad_(False)
    loops = {"dense loop": dense} | ({"thin loop": thin} if len(weight) > 2 * weight.shape[1] else {})
    yield from against_loops(layer, loops, x, batches, weight, lateral)

    def trainable(x):
        return dense(x, layer.weight, layer.weight @ layer.weight.T - torch.eye(len(weight)))

    yield training_step(layer, {"dense loop": trainable}, x[:100])


@case(
    "ConvLCA",
    {
        "tiny": ["digits", 8, 3, 1, 1, [1]],
        "fashion": ["fashion-mnist", 32, 5, 1, 2, [100]],
        "cifar10": ["cifar10", 64, 8, 2, 3, [100]],
        "cifar10-3x3": ["cifar10", 32, 3, 1, 1, [100]],
    },
    {
        "mnist": ["mnist", 32, 5, 1, 2, BATCHES],
        "scenes": ["vanhateren", 128, 8, 4, 2, BATCHES],
        "cifar10-5x5": ["cifar10", 64, 5, 1, 2, [100]],
    },
)
def convolution(_, source, neurons, size, stride, padding, batches):
    """25 steps with learned filters, against a loop in either memory layout."""
    x = (
        ag.data.natural_patches(n=2000, size=32)
        if source == "vanhateren"
        else subjects.held_out(source, 2000)
    )
    x = x - x.mean((1, 2, 3), keepdim=True) if source == "cifar10" else x
    shape = {"kernel_size": size, "stride": stride, "padding": padding}
    layer = ag.learn_dictionary(x[len(x) // 2 :], neurons, batches=100, steps=25, **shape).requires_grad_(
        False
    )
    layer.step_size, threshold = layer.stable_step(), layer.threshold

    def loop(x, layout):
        x, weight = (value.to(memory_format=layout, copy=True) for value in (x, layer.weight))
        u = torch.zeros_like(conv2d(x, weight, None, stride, padding))
        for _ in range(25):
            code = (u - threshold).relu()
            residual = x - conv_transpose2d(code, weight, None, stride, padding)
            u = u + layer.step_size * (conv2d(residual, weight, None, stride, padding) + code - u)
        return (u - threshold).relu()

    layouts = {"loop": torch.contiguous_format, "channels-last loop": torch.channels_last}
    loops = {name: partial(loop, layout=layout) for name, layout in layouts.items()}
    rows = list(against_loops(layer, loops, x, batches))
    yield from (min(pair, key=lambda row: row.theirs) for pair in zip(rows[::2], rows[1::2], strict=True))
    yield training_step(layer, loops, x[:100])


def judge(x, weight, code, threshold):
    """Each input's energy and duality gap, in float64."""
    x, weight, code = (np.asarray(value, np.float64) for value in (x, weight, code))
    residual = x - code @ weight
    energy = (residual**2).sum(1) / 2 + threshold * code.sum(1)
    dual = residual * (threshold / (residual @ weight.T).max(1, keepdims=True, initial=threshold))
    return energy, energy - (dual * x).sum(1) + (dual**2).sum(1) / 2


@case("LCA-equilibrium", *DICTIONARIES)
def equilibrium(name, *batches):
    """SPAMS's lasso gets the atoms or a ready Gram matrix, whichever is faster."""
    trained, x = subjects.dictionary(name.partition(":")[0])
    weight, threshold = trained.weight.detach(), trained.threshold
    atoms, gram = np.asfortranarray(weight.T), np.asfortranarray(weight @ weight.T)
    lasso = partial(spams.lasso, lambda1=threshold, pos=True, numThreads=torch.get_num_threads())
    ways = (
        lambda x: lasso(x.numpy().T, D=atoms),
        lambda x: lasso(x.numpy().T, Q=gram, q=(x @ weight.T).numpy().T),
    )
    layer = ag.LCA.from_weight(weight, threshold=threshold, steps=None).requires_grad_(False)
    judged = (
        judge(x[:100], weight, code, threshold) for code in (layer(x[:100]), ways[1](x[:100]).toarray().T)
    )
    note = "gap {:.0e}, its {:.0e}".format(*(np.max(gap / energy) for energy, gap in judged))
    for batch in batches:
        calls, spent = 20 if batch == 1 else 1, fastest({way: rounds(way, x, batch) for way in ways})[1]
        yield Row(f"batch {batch:,}", timed(rounds(layer, x, batch))[0] / calls, "SPAMS", spent / calls, note)


def with_spams(x, neurons, threshold, seconds):
    options = {"mode": 2, "posAlpha": True, "numThreads": torch.get_num_threads(), "verbose": False}
    return spams.trainDL(x.numpy().T, K=neurons, lambda1=threshold, iter=-seconds, **options).T


def with_scikit_learn(x, neurons, threshold, seconds):
    """Started from inputs, as the others are, and with the coder that allows non-negative codes."""
    from sklearn.decomposition import MiniBatchDictionaryLearning

    end, random = time.perf_counter() + seconds, np.random.default_rng(0)
    first = normalize(x[random.choice(len(x), neurons, False)], dim=1).numpy()
    options = {"fit_algorithm": "cd", "positive_code": True, "n_jobs": torch.get_num_threads()}
    learner = MiniBatchDictionaryLearning(
        neurons, alpha=threshold, dict_init=first, random_state=0, **options
    )
    while time.perf_counter() < end:
        learner.partial_fit(x[random.integers(len(x), size=learner.batch_size)].numpy())
    return learner.components_


def learn(x, neurons, threshold, batches, **options):
    return ag.learn_dictionary(x, neurons, threshold=threshold, batches=batches, **options).weight.detach()


def with_the_papers_rule(x, neurons, threshold, seconds):
    paper = partial(learn, x, neurons, threshold, method="paper", step_size=STEP)
    return partial(paper, int(20 * seconds / timed(partial(paper, 20), 2)[0]))


@case(
    "learn_dictionary",
    {
        "tiny": ["digits", 32, 0.25, 1],
        "fashion": ["fashion-mnist", 768, 0.4, 5],
        "scenes-768": ["vanhateren", 768, 0.72, 8],
    },
    {
        "scenes-768:all": ["vanhateren", 768, 0.72, 12],
        "scenes-2560": ["vanhateren", 2560, 0.72, 12],
        "mnist-768": ["mnist", 768, 0.25, 12],
        "mnist-1568": ["mnist", 1568, 0.3, 12],
    },
)
def learning(_, source, neurons, threshold, seconds):
    """A rival learns for about `seconds`. Ours starts afresh with more batches until its energy is as low."""
    x = ag.data.natural_patches(n=300_000) if source == "vanhateren" else subjects.load_data(source).x_train
    job, test = (x.flatten(1), neurons, threshold), subjects.held_out(source, 1000).flatten(1)

    def once(function):
        spent, weight = timed(function, 1e-9)
        layer = ag.LCA.from_weight(weight, threshold=threshold, steps=None).requires_grad_(False)
        return spent, judge(test, weight, layer(test), threshold)[0].mean()

    learn(*job, 1)
    rivals = {"SPAMS": partial(with_spams, *job, seconds)}
    if seconds > 10:
        rivals["scikit-learn"] = partial(with_scikit_learn, *job, seconds)
        rivals["the paper's rule"] = with_the_papers_rule(*job, seconds)
    results, batches = {name: once(rival) for name, rival in rivals.items()}, 4
    while results:
        own, reached = once(partial(learn, *job, batches := round(1.5 * batches)))
        for name, (spent, goal) in list(results.items()):
            if reached <= goal or own > 2 * seconds:
                yield Row(f"{neurons:,} neurons", own, name, spent, f"energy {reached:.4g}, its {goal:.4g}")
                del results[name]
