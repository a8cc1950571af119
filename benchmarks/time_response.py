"""Curvature beside the paper's full grid, and the other measures of neurons beside their passes."""

from functools import partial

import subjects
import torch
from curvature_grid import agreement, dense_lca, grid_curvature
from harness import Row, beside_passes, case, timed
from passes import resident

import advgeom as ag
from advgeom import response


def draw(preferred, n):
    """Units, their preferred stimuli, and second directions: other neurons' and noise in turn."""
    units = torch.randint(len(preferred), (n,))
    other = preferred[(units + torch.randint(1, len(preferred), (n,))) % len(preferred)]
    other[1::2] = torch.randn_like(other[1::2])
    return units, preferred[units], other


def neurons(name):
    """A layer, stimuli for it, each neuron's preferred one, the planes' scale, and their centre."""
    if name not in ("resnet", "transformer"):
        layer, x = subjects.dictionary(name)
        return layer, x, layer.weight.detach(), float(x.norm(dim=1).mean()), None
    layer = response.at_layer(subjects.model(name), "layer2.1" if name == "resnet" else "blocks.1")
    x = subjects.data(name).x_test
    blank = x.mean((0, 2, 3))[:, None, None].expand(x.shape[1:])
    return (
        layer,
        x,
        response.preferred_stimuli(layer, range(32), x[:100], 0.5, centre=blank, steps=40),
        0.5,
        blank,
    )


@case(
    "curvature",
    {"tiny": [2], "scenes-768": [8], "transformer": [32]},
    {"scenes-768:100": [100], "scenes-2560": [4], "mnist-768": [40], "resnet": [150]},
)
def curvature(name, n):
    """The grid shows all 900 points of a plane to the model; for an LCA, to the plain dense loop."""
    layer, _, preferred, scale, centre = neurons(name.partition(":")[0])
    planes = draw(preferred, n)
    ag.curvature(layer, *(part[:2] for part in planes), scale, centre=centre)
    seconds, found = timed(partial(ag.curvature, layer, *planes, scale, centre=centre))
    if centre is None:
        grid = partial(
            grid_curvature,
            dense_lca(preferred, layer.threshold, layer.steps, layer.step_size),
            *planes,
            scale,
        )
    else:
        grid = partial(grid_curvature, layer, *planes, scale, centre, 150)
    spent, fits = timed(grid)
    note = f"{agreement(found, fits):.1%} agree, {found.evaluations.double().mean():.0f} stimuli each"
    yield Row(f"{n} planes", seconds, "full grid", spent, note)


@case("curvature-memory", long={"divisive": []})
def memory(name):
    """The peak is the whole process's, so run this alone."""
    model = subjects.model(name)
    weight = next(model.parameters())
    for planes in (3, 300):
        job = partial(response.population_curvature, model, range(100), weight[:100], 31.77, others=weight)
        seconds, found = timed(partial(job, planes=planes))
        yield Row(f"{len(found.iso):,} planes", seconds, note=f"peak {resident():.2f} GB")


@case("principal_curvatures", {"tiny": [2], "transformer": [2]})
def principal(name, n):
    """Against autograd's Hessian, a row at a time or all at once, and its eigenvalues."""
    layer, x = (subjects.model(name), subjects.data(name).x_test[:n])
    smooth = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))
    layer, x = (smooth.requires_grad_(False), torch.randn(n, 16)) if name == "tiny" else (layer, x)

    def plain():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            for unit, point in enumerate(x):
                hessian = torch.autograd.functional.hessian(
                    lambda v, i=unit: layer(v[None])[0, i], point, vectorize=True
                )
                torch.linalg.eigvalsh(hessian.view(point.numel(), -1).double())

    ours = partial(response.principal_curvatures, layer, range(n), x)
    ours(), plain()
    yield Row(f"{n} points", timed(ours)[0], "autograd's Hessian", timed(plain)[0])


def paths(layer, x, w, scale, centre):
    walked = x[: len(w), None] + torch.linspace(0, 1, 10).view(-1, *[1] * (w.ndim - 1)) * w[:, None]
    return response.project_paths(layer, range(len(w)), w, w.roll(1, 0), walked, centre=centre)


JOBS = {  # those without a peer: the job, and the large input with its number of neurons
    "population_curvature": (
        lambda f, x, w, s, c: response.population_curvature(f, range(len(w)), w, s, planes=2, centre=c),
        "scenes-2560",
        4,
    ),
    "preferred_stimuli": (
        lambda f, x, w, s, c: response.preferred_stimuli(f, range(len(w)), x[:100], s, centre=c),
        "transformer",
        32,
    ),
    "selectivity": (lambda f, x, w, s, c: ag.selectivity(f, range(len(w)), w, x[:1000]), "scenes-2560", 8),
    "neuron_attack": (
        lambda f, x, w, s, c: response.neuron_attack(f, range(len(w)), x[: len(w)], step_size=0.1),
        "scenes-2560",
        16,
    ),
    "project_paths": (paths, "transformer", 4),
}


def alone(job, name, n):
    layer, x, preferred, scale, centre = neurons(name)
    yield beside_passes(f"{n} neurons", partial(job, layer, x, preferred[:n], scale, centre))


for title, (job, name, n) in JOBS.items():
    case(title, {"tiny": [2], name: [n]}, None, job)(alone)


@case("battery", {"scenes-768": [8]})
def battery(name, n):
    """Gratings of every kind, for the neurons and for their controls."""
    layer, _, preferred, _, _ = neurons(name)
    yield beside_passes(f"{n} neurons", partial(ag.selectivity, layer, range(n), preferred[:n], battery=True))


def on_classifier(job, name, n):
    yield beside_passes(f"{n:,} inputs", partial(job, *subjects.classified(name, n)))


for title, job, large in (
    ("classifier_attack", lambda model, x, y: response.classifier_attack(model, x, (y + 1) % 10), 64),
    ("margins", lambda model, x, y: response.margins(model)(x), 1000),
    ("at_layer", lambda model, x, y: response.at_layer(model, "relu1")(x), 1000),
):
    case(title, {"tiny": [4], "fashion": [large]}, None, job)(on_classifier)
