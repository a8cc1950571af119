"""`DecisionBased` beside the HopSkipJump of Foolbox and of ART. Both sides see only labels."""

import math
from contextlib import suppress

import numpy as np
import subjects
import torch
from harness import Row, case, timed
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingClassifier
from torch import nn

import advgeom as ag
from advgeom.threat.norms import NORMS

PEER_QUERIES = 10_000
CAPS = 300, 1000, 3000
TREE_CAPS = 150, 300, 1000


class OutOfQueriesError(Exception):
    pass


class Tally(nn.Module):
    """Gives the peer `PEER_QUERIES` passes, and credits it with the nearest example among all of them."""

    def __init__(self, model, x, y):
        super().__init__()
        self.model, self.x, self.y = model, x, y
        self.passes, self.best = 0, torch.full((len(x),), math.inf)

    def forward(self, points):
        if self.passes == PEER_QUERIES:
            raise OutOfQueriesError
        logits = self.model(points)
        distance = (points - self.x).flatten(1).norm(dim=1).where(logits.argmax(1) != self.y, math.inf)
        self.passes, self.best = self.passes + 1, self.best.minimum(distance)
        return logits


def foolbox_distances(model, x, y):
    import foolbox

    torch.manual_seed(0)
    tally = Tally(model, x, y).eval()
    with suppress(OutOfQueriesError):
        foolbox.attacks.HopSkipJumpAttack().run(foolbox.PyTorchModel(tally, (0, 1)), x, y)
    return tally.best


@case("labels-only", {"mnist": [32], "resnet": [16, 12]}, {"mnist-fc": [32]})
def images(name, n, skipped=0):
    """The L2 distances at each cap, with and without the training data, against the peer's at 10,000.

    The first `skipped` images are left out, because the attack was tuned on them.
    """
    (model, x, y), data = subjects.classified(name, skipped + n), subjects.data(name)
    x, y = x[skipped:], y[skipped:]
    spent, theirs = timed(lambda: foolbox_distances(model, x, y), patience=1e-9)
    for reference in ((data.x_train, data.y_train), None):
        for cap in CAPS:

            def attack(cap=cap, reference=reference):
                method = ag.attacks.DecisionBased(2, cap)
                return ag.attack(lambda v: model(v).argmax(1), x, y, method, reference=reference).distance

            seconds, mine = timed(attack, patience=1e-9)
            size = f"{n} inputs, {cap:,} queries, {'with' if reference else 'no'} data"
            note = (
                f"median {mine.quantile(0.5):.3f} against {theirs.quantile(0.5):.3f}, "
                f"mean {mine.mean():.3f} against {theirs.mean():.3f}"
            )
            yield Row(size, seconds, "Foolbox HopSkipJump, 10,000 queries", spent, note)


@case("trees", {"l2": [20], "linf": [20]})
def trees(norm, n):
    """100 boosted trees on the standardised breast cancer table. ART runs with its defaults."""
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import SklearnClassifier

    x, y = load_breast_cancer(return_X_y=True)
    order = np.random.default_rng(1).permutation(len(x))
    x, y = ((x - x.mean(0)) / x.std(0)).astype("float32")[order], y[order]
    train, bounds = (x[100:], y[100:]), (x.min(0), x.max(0))
    model = GradientBoostingClassifier(random_state=0).fit(*train)
    right = np.flatnonzero(model.predict(x[:100]) == y[:100])[:n]
    x, y = x[right], y[right]

    def distances(examples):
        sizes = np.linalg.norm(examples - x, NORMS[norm], axis=1)
        return np.where(model.predict(examples) != y, sizes, math.inf)

    np.random.seed(0)  # ART draws from the global generator
    peer = HopSkipJump(SklearnClassifier(model, clip_values=bounds), norm=NORMS[norm], verbose=False)
    spent, examples = timed(lambda: peer.generate(x))
    theirs = distances(examples)
    solved = np.isfinite(theirs)
    for cap in TREE_CAPS:
        method = ag.attacks.DecisionBased(NORMS[norm], cap)
        seconds, result = timed(lambda m=method: ag.attack(model, x, y, m, bounds=bounds, reference=train), 3)
        mine = distances(result.examples.numpy())
        note = f"mean {mine[solved].mean():.3f} against {theirs[solved].mean():.3f}"
        note += f", nearer on {(mine <= theirs).sum()} of {n}; it solved {solved.sum()}"
        yield Row(f"{n} inputs, {cap:,} queries", seconds, "ART HopSkipJump", spent, note)
