"""`advgeom.curvature` beside the full grid, in one run.

python benchmarks/curvature.py lca DICTIONARY [--planes 100]   against the dense loop on the dense grid
python benchmarks/curvature.py resnet WEIGHTS [--planes 100]   evaluations of a black box
python benchmarks/curvature.py memory NETWORK [--planes 60000]  peak memory of a first layer's population
"""

import argparse
import resource
import time

import torch
from curvature_grid import agreement, dense_lca, grid_curvature
from resnet20 import resnet20

import advgeom as ag
from advgeom.workflows.subject import find_stimuli


def timed(function, *arguments, **options):
    began = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - began


def draw(preferred, n):
    """Units, their preferred stimuli, and second directions: other neurons' and noise in turn."""
    units = torch.randint(len(preferred), (n,))
    other = preferred[(units + torch.randint(1, len(preferred), (n,))) % len(preferred)]
    other[1::2] = torch.randn_like(other[1::2])
    return units, preferred[units], other


def compare(response, baseline, planes, scale, centre=None, batch_size=900):
    ag.curvature(response, *(part[:2] for part in planes), scale, centre=centre)  # compiles and warms up
    ours, seconds = timed(ag.curvature, response, *planes, scale, centre=centre)
    fits, grid_seconds = timed(
        grid_curvature, baseline, *planes, scale, 0 if centre is None else centre, batch_size
    )
    n, fitted, shown = len(fits), ours.iso.isfinite().sum(), float(ours.evaluations.double().mean())
    print(f"{n} planes, scale {scale:.3g}, {torch.get_num_threads()} threads, {fitted} fitted")
    print(f"per plane: grid {1000 * grid_seconds / n:.0f} ms, advgeom {1000 * seconds / n:.1f} ms")
    print(f"{grid_seconds / seconds:.1f}x faster; {shown:.0f} stimuli, {900 / shown:.1f}x fewer")
    print(f"{agreement(ours, fits):.1%} of planes agree")


def lca(file, n):
    model = ag.networks.load(file)
    layer, weight = model.lca, model.lca.weight.detach()
    scale = float(find_stimuli(model, None, None, None, 2000, 0).x.flatten(1).norm(dim=1).mean())
    print(layer)
    compare(layer, dense_lca(weight, layer.threshold, layer.steps, layer.step_size), draw(weight, n), scale)


def resnet(file, n):
    response, x = ag.response.at_layer(resnet20(file), "layer2.1"), ag.data.load("cifar10").x_test
    blank = x.mean((0, 2, 3))[:, None, None].expand(3, 32, 32)
    preferred = ag.response.preferred_stimuli(response, range(32), x[:100], 0.5, centre=blank, steps=40)
    compare(response, response, draw(preferred, n), 0.5, blank, batch_size=150)


def memory(file, n):
    model = ag.networks.load(file)
    weight = next(model.parameters()).detach()
    for planes in (n // 100, n):
        arguments = model, range(100), weight[:100], 31.77
        found, seconds = timed(
            ag.response.population_curvature, *arguments, others=weight, planes=planes // 200
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{len(found.iso)} planes in {seconds:.1f} s; the process has peaked at {peak:.0f} MB")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (lca, resnet, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("file")
    parser.add_argument("--planes", type=int)
    given = parser.parse_args()
    torch.manual_seed(0)
    cases[given.case](given.file, given.planes or (60_000 if given.case == "memory" else 100))
