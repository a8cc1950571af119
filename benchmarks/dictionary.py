"""Time to the same held-out energy: python benchmarks/dictionary.py DATA NEURONS THRESHOLD [SECONDS]

Each rival learns for about SECONDS (12). `learn_dictionary` then runs from scratch with more and more
batches, and the first run whose energy is no higher gives the time. All dictionaries are judged on the
exact codes of 1,000 held-out inputs.
"""

import sys
import time

import numpy as np
import spams
import torch
from lca_common import STEP, held_out, judge, row
from sklearn.decomposition import MiniBatchDictionaryLearning

import advgeom as ag


def with_spams(x, neurons, threshold, seconds):
    options = {"mode": 2, "posAlpha": True, "numThreads": torch.get_num_threads(), "verbose": False}
    return spams.trainDL(x.numpy().T, K=neurons, lambda1=threshold, iter=-seconds, **options).T


def with_scikit_learn(x, neurons, threshold, seconds):
    """Started from inputs, as the others are, and with the coder that allows non-negative codes."""
    end, random = time.perf_counter() + seconds, np.random.default_rng(0)
    first = torch.nn.functional.normalize(x[random.choice(len(x), neurons, False)], dim=1).numpy()
    options = {"fit_algorithm": "cd", "positive_code": True, "n_jobs": torch.get_num_threads()}
    learner = MiniBatchDictionaryLearning(
        neurons, alpha=threshold, dict_init=first, random_state=0, **options
    )
    while time.perf_counter() < end:
        learner.partial_fit(x[random.integers(len(x), size=learner.batch_size)].numpy())
    return learner.components_


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def compare(name, neurons, threshold, seconds):
    x = ag.data.natural_patches(n=300_000) if name == "vanhateren" else ag.data.load(name).x_train
    x, test = x.flatten(1), held_out(name, 1000).flatten(1)

    def ours(batches, **options):
        return ag.learn_dictionary(
            x, neurons, threshold=threshold, batches=batches, **options
        ).weight.detach()

    @torch.no_grad()
    def energy(weight):
        code = ag.LCA.from_weight(weight, threshold=threshold, steps=None)(test)
        return judge(test, weight, code, threshold)[0].mean()

    paper = {"method": "paper", "step_size": STEP}
    ours(1), ours(1, **paper)  # compiles
    pace = timed(ours, 20, **paper)[1] / 20
    runs = {
        "SPAMS": timed(with_spams, x, neurons, threshold, seconds),
        "scikit-learn": timed(with_scikit_learn, x, neurons, threshold, seconds),
        "paper's rule": timed(ours, int(seconds / pace), **paper),
    }
    rivals = {rival: (energy(weight), spent) for rival, (weight, spent) in runs.items()}
    batches = 4
    while rivals:
        weight, own = timed(ours, batches := round(1.5 * batches))
        reached = energy(weight)
        for rival, (goal, spent) in list(rivals.items()):
            if reached <= goal or own > 2 * seconds:
                verdict = f"{spent / own:.1f}x" if reached <= goal else "not reached"
                theirs, mine = f"{goal:.4g} in {spent:.0f} s", f"{reached:.4g} in {own:.2f} s"
                row(f"{name} {neurons}", rival, theirs, mine, verdict)
                del rivals[rival]


if __name__ == "__main__":
    data, size, level, *limit = sys.argv[1:]
    compare(data, int(size), float(level), int(limit[0]) if limit else 12)
