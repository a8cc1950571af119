"""What the LCA and dictionary benchmarks share: inputs, the clock, and the judge of a code."""

import time

import numpy as np
import torch

import advgeom as ag
from advgeom.core.model import borrowed

BATCHES = 1, 100, 1000
STEPS, STEP = 75, 1 / 30


def held_out(name, n):
    x = ag.data.natural_patches(n=n, held_out=True) if name == "vanhateren" else ag.data.load(name).x_test
    return x[:n]


def dictionary(file):
    """A label, the atoms, the threshold and 1,000 held-out inputs for a dictionary's file."""
    network = ag.networks.load(file)
    name, lca = ag.networks.describe(network)["data"], network.lca
    with borrowed(network):
        x = network[:-1](held_out(name, 1000))
    return f"{name} {len(lca.weight)}", lca.weight.detach(), lca.threshold, x


def seconds(function, x, batch, patience=0.5):
    """The mean time of a call, in the best of up to five rounds. Rounds stop once `patience` is used up.

    A round is one batch, or at batch size 1 the first twenty inputs in turn.
    """
    parts = x[: max(20, batch)].split(batch) if batch == 1 else [x[:batch]]
    function(x[:1])
    time.sleep(0.05)  # lets the last library's threads stop spinning
    rounds = []
    while len(rounds) < 5 and sum(rounds) < patience:
        start = time.perf_counter()
        for part in parts:
            function(part)
        rounds.append(time.perf_counter() - start)
    return min(rounds) / len(parts)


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


def judge(x, weight, code, threshold):
    """Each input's energy and duality gap, in float64."""
    x, weight, code = (np.asarray(value, np.float64) for value in (x, weight, code))
    residual = x - code @ weight
    energy = (residual**2).sum(1) / 2 + threshold * code.sum(1)
    dual = residual * (threshold / (residual @ weight.T).max(1, keepdims=True, initial=threshold))
    return energy, energy - (dual * x).sum(1) + (dual**2).sum(1) / 2


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
