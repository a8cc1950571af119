"""The measurements of Paiton et al. (2020), and LCA under minimal attacks and adversarial training."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from advgeom import networks
from advgeom.attacks import SignDescent, attack, calibrate
from advgeom.data import Data
from advgeom.papers.inputs import correct, shuffled
from advgeom.papers.shelf import Shelf
from advgeom.workflows import compare, neurons

AUTOENCODERS = ("linear-ae", "relu-ae", "sigmoid-ae")
OVERCOMPLETE = {2: 512, 4: 1024, 10: 2560}
# From the authors' code: the threshold for each width of the first layer, and the attack's step.
WIDTHS = {"mnist": {768: 0.25, 1568: 0.3}, "gray-cifar10": {1568: 0.35, 3136: 0.35}}
STEP_SIZES = {"mnist": 0.005, "gray-cifar10": 0.001}
WIDTH, SCENE_THRESHOLD, CONFIDENCE = 768, 0.72, 0.9
BUDGET = 0.1  # of adversarial training, in Linf
PICTURED = 4


@dataclass(frozen=True, kw_only=True)
class Size:
    shrink: int = 1  # every layer has this many times fewer neurons than the paper's
    batches: int | None  # of dictionary learning, where there are over 1,024 neurons
    tuned: int = WIDTH  # neurons of each of the four models
    curved: int  # neurons at each overcompleteness
    planes: int = 1  # of each kind for each of those
    images: dict[str, int]
    compared: int
    seeds: int = 3
    effort: float = 1
    steps: int = 500
    # Options of `train`: for all "learning" of dictionaries, all other "fitting", and single networks.
    training: dict[str, dict[str, Any]] = field(default_factory=dict)


def _training(scale: int) -> dict[str, dict[str, Any]]:
    """Step sizes and decay were chosen on the last tenth of the training set, and lengths by their cost."""
    twin, head = {"epochs": 100 * scale, "batch_size": 500}, {"step_size": 3e-3}
    return {
        "gray-cifar10/mlp2": twin,
        "gray-cifar10/mlp3": twin,
        "gray-cifar10/lca2": head | {"views": 2 * scale, "epochs": 4},
        "gray-cifar10/lca3": head | {"views": 4 * scale, "epochs": 6, "batch_size": 500, "weight_decay": 0.3},
        "robust/mlp2": {"epochs": 6 * scale},
        "robust/lca2": {"epochs": 2 * scale},
    }


SIZES = {
    "smoke": Size(
        shrink=16,
        batches=20,
        tuned=6,
        curved=6,
        images={"mnist": 10, "gray-cifar10": 10},
        compared=12,
        seeds=1,
        effort=0.1,
        steps=60,
        training={"learning": {"batches": 20, "lca_steps": 20}, "fitting": {"epochs": 2, "batch_size": 64}},
    ),
    "standard": Size(
        batches=400,
        curved=300,
        images={"mnist": 1000, "gray-cifar10": 200},
        compared=100,
        training=_training(1),
    ),
    "paper": Size(
        batches=None,
        curved=100,
        planes=300,
        images={"mnist": 5000, "gray-cifar10": 5000},
        compared=1000,
        training=_training(4),
    ),
}


@dataclass(frozen=True)
class _Recipe:
    shelf: Shelf
    sources: dict[str, Any]
    size: Size

    def dictionary(self, data: str, width: int, seed: int) -> str:
        """The name of a network of LCA neurons alone, once it is on the shelf."""
        name, threshold = (
            f"{data}-dictionary-{width}-seed{seed}",
            WIDTHS.get(data, {}).get(width, SCENE_THRESHOLD),
        )
        options = {
            "neurons": width // self.size.shrink,
            "batches": self.size.batches if width > 1024 else None,
        }
        options |= self.size.training.get("learning", {})
        self.shelf.network(name, "dictionary", self.sources[data], threshold=threshold, seed=seed, **options)
        return name

    def network(self, data: str, kind: str, width: int, seed: int, robust: bool = False) -> nn.Module:
        training = self.size.training
        options = {
            **training.get("fitting", {}),
            **training.get(f"{'robust' if robust else data}/{kind}", {}),
        }
        if kind.startswith("lca"):
            options["dictionary"] = self.shelf.file(self.dictionary(data, width, seed))
        else:
            options["neurons"] = width // self.size.shrink
        name = f"{data}-{kind}-{width}{'-robust' * robust}-seed{seed}"
        return self.shelf.network(
            name, kind, self.sources[data], budget=BUDGET if robust else None, seed=seed, **options
        )

    def twins(
        self, data: str, depth: int, width: int, seed: int, robust: bool = False
    ) -> dict[str, nn.Module]:
        kinds = {"without LCA": f"mlp{depth}", "with LCA": f"lca{depth}"}
        return {name: self.network(data, kind, width, seed, robust) for name, kind in kinds.items()}


def measure(shelf: Shelf, sources: dict[str, Any], size: Size, seed: int) -> dict[str, Any]:
    recipe = _Recipe(shelf, sources, size)

    def study(
        name: str, model: Any, count: int, planes: int = 1, data: str = "vanhateren", **options: Any
    ) -> Any:
        return shelf.keep(
            f"neurons-{name}",
            neurons,
            model,
            sources[data],
            neurons=count,
            planes=planes,
            seed=seed,
            device=shelf.device,
            **options,
        )

    def coder(width: int) -> Any:
        return shelf.file(recipe.dictionary("vanhateren", width, seed))

    def contest(seed: int, robust: bool) -> Any:
        models, name = (
            recipe.twins("mnist", 2, WIDTH, seed, robust),
            f"compare{'-robust' * robust}-seed{seed}",
        )
        options = {"samples": size.compared, "effort": size.effort, "references": 0 if robust else None}
        return shelf.keep(name, compare, models, sources["mnist"], seed=seed, device=shelf.device, **options)

    pairs = {
        (data, depth, width): shelf.keep(
            f"pair-{data}-{depth}-{width}",
            _pair,
            recipe.twins(data, depth, width, seed),
            sources[data],
            data,
            size,
            seed,
        )
        for data, widths in WIDTHS.items()
        for width in widths
        for depth in (2, 3)
    }
    models = {
        kind: study(kind, recipe.network("vanhateren", kind, WIDTH, seed), size.tuned)
        for kind in AUTOENCODERS
    }
    seeds = range(seed, seed + size.seeds)
    return {
        "pairs": pairs,
        "models": models | {"lca": study("lca", coder(WIDTH), size.tuned)},
        "overcomplete": {
            n: study(f"{n}x", coder(w), size.curved, size.planes) for n, w in OVERCOMPLETE.items()
        },
        "classifier": study(
            "mnist", recipe.network("mnist", "lca2", WIDTH, seed), 2, data="mnist", samples=100
        ),
        "plain": [contest(s, robust=False) for s in seeds],
        "robust": [contest(s, robust=True) for s in seeds],
    }


def _pair(models: dict[str, nn.Module], data: Data, kind: str, size: Size, seed: int) -> dict[str, Any]:
    """Two calibrated models under the paper's attack, on the same inputs and with the same targets."""
    tested, held_out = shuffled(data, seed).chunk(2)
    rows, found = correct(data, list(models.values()), tested, size.images[kind]), {}
    x, y, method = data.x_test, data.y_test, SignDescent(step_size=STEP_SIZES[kind], steps=size.steps)
    for name, model in models.items():
        fit = calibrate(model, x[held_out], y[held_out], test=(x[tested], y[tested]))
        goal: dict[str, Any] = {"target": "random", "confidence": CONFIDENCE, "temperature": fit.temperature}
        adv = attack(model, x[rows], y[rows], method, seed=seed, **goal)
        found[name] = {
            "accuracy": networks.describe(model)["accuracy"],
            "calibration": fit,
            "squared": adv.distance.double().square() / x[0].numel(),
            "examples": adv[slice(PICTURED)],
            "classes": list(data.classes),
        }
    return found
