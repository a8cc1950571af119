"""Certified radii beside auto_LiRPA, and verdicts on published networks whose answers are known.

published.py says which files the networks need, and docs/certifying.md how to install the peer.

Both sides are given each input's distance from `Minimal`, whose time neither is charged.
"""

import math
import resource
from functools import cache, partial

import subjects
import torch
from harness import Row, case, timed
from published import brackets, network, on_test_images

import advgeom as ag

BISECTIONS = 10
PEER_METHODS = {"crown": "CROWN", "alpha-crown": "CROWN-Optimized", "branch-and-bound": "CROWN-Optimized"}


@cache
def attacked(name, n):
    """The attack on n test images, and what a radius is measured against: a bracket's top, or the attack."""
    rows, top = slice(n), None
    if name == "mlp-256x2":
        rows, top = (column[:n] for column in brackets())
    found = ag.attack(*on_test_images(name, rows), ag.attacks.Minimal(math.inf))
    return found, found.distance if top is None else top


def bisected(model, found, method):
    """auto_LiRPA's radii, for all inputs in one batch."""
    from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

    x, identity = found.inputs, torch.eye(10)
    margins = torch.stack([identity[y] - identity[torch.arange(10) != y] for y in found.labels])
    bounded = BoundedModule(model, x)
    low, high = torch.zeros(len(x)), found.distance
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        reach = middle.view(-1, 1, 1, 1)
        box = PerturbationLpNorm(x_L=(x - reach).clamp(0, 1), x_U=(x + reach).clamp(0, 1))
        with torch.set_grad_enabled(method != "CROWN"):
            bounds, _ = bounded.compute_bounds(
                (BoundedTensor(x, box),), C=margins, method=method, bound_upper=False
            )
        proven = bounds.amin(1) > 0
        low = middle.where(proven, low)
        high = high.where(proven, middle)
    return low


@cache
def peer(name, n, method):
    return timed(partial(bisected, network(name), attacked(name, n)[0], method))


def ours(name, n, method):
    found, _ = attacked(name, n)
    certify = partial(ag.certify, network(name), found.inputs, found.labels, method=method, attack=found)
    seconds, proof = timed(certify)
    return seconds, proof.radius


def share(radius, top):
    return f"{float((radius / top).nanquantile(0.5)):.1%}"


def radii(method, name, n):
    """The time for all radii, and their median share of the bracket's top or of the attack's distance."""
    seconds, mine = ours(name, n, method)
    spent, theirs = peer(name, n, PEER_METHODS[method])
    top = attacked(name, n)[1]
    quality = f"radius {share(mine, top)} against {share(theirs, top)}"
    yield Row(f"{n} inputs", seconds, f"auto_LiRPA {PEER_METHODS[method]}", spent, quality)


case("certify-crown", {"mlp-256x2": [100], "cnn-a-adv": [20]}, None, "crown")(radii)
case("certify-alpha-crown", {"mlp-256x2": [20]}, None, "alpha-crown")(radii)
case("certify", {"mlp-256x2": [20]}, None, "branch-and-bound")(radii)


@case("certify-tightness", long={"mlp-256x2": [100]})
def tightness(name, n):
    """Each method on all the brackets, without the peer."""
    for method in PEER_METHODS:
        seconds, mine = ours(name, n, method)
        yield Row(f"{n} inputs, {method}", seconds, note=f"radius {share(mine, attacked(name, n)[1])}")


@case(
    "certify-budget",
    long={"lpd-0.1": [10_000, 0.1, 1], "lpd-0.3": [10_000, 0.3, 1], "cnn-a-adv": [100, 0.3, 5]},
)
def verdicts(name, n, budget, effort):
    """The verdicts, with the attack's time. Unknown inputs are tried again in float64, at effort 1."""
    data = subjects.load_data("mnist")
    x, y = data.x_test[:n], data.y_test[:n]
    seconds, proof = timed(partial(ag.certify, network(name), x, y, budget=budget, effort=effort))
    unknown = ~proof.verified & ~proof.falsified
    again = ag.certify(network(name).double(), x[unknown].double(), y[unknown], budget=budget)
    note = (
        f"{int(proof.verified.sum())} verified, {int(proof.falsified.sum())} falsified, {int(unknown.sum())} "
        f"unknown; of those in float64 {int(again.verified.sum())} verified and {int(again.falsified.sum())} "
        f"falsified; peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB"
    )
    yield Row(f"{n} inputs, effort {effort}", seconds, note=note)
