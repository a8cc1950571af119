"""The measurements of Paiton et al. (2020), and LCA under minimal attacks and adversarial training."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from torch import nn

from advgeom import networks
from advgeom.attacks import SignDescent, attack, calibrate
from advgeom.papers.inputs import correct, shuffled
from advgeom.papers.workspace import TrainingOptions, Workspace
from advgeom.workflows import Comparison, Neurons, compare, neurons

# The names of an LCA classifier and of its control network, which has leaky ReLUs in the LCA's place.
LCA = "with LCA"
CONTROL = "without LCA"
AUTOENCODERS = ("linear-ae", "relu-ae", "sigmoid-ae")
# The number of neurons at each overcompleteness, for patches of 256 pixels.
OVERCOMPLETE = {2: 512, 4: 1024, 10: 2560}
# The classifiers' widths, each with its LCA's threshold, from the authors' code.
THRESHOLDS = {"mnist": {768: 0.25, 1568: 0.3}, "gray-cifar10": {1568: 0.35, 3136: 0.35}}
# The step of the paper's attack, from the authors' code.
STEP_SIZES = {"mnist": 0.005, "gray-cifar10": 0.001}
# The paper's usual width of the first layer.
WIDTH = 768
# The paper's threshold for natural scenes.
SCENE_THRESHOLD = 0.72
# The calibrated confidence at which the paper's attack stops.
CONFIDENCE = 0.9
# The Linf budget of adversarial training.
BUDGET = 0.1
# Dictionaries wider than this are slow to learn, so `Size.batches` may shorten their training.
WIDE = 1024
# The examples of each network that the page shows.
PICTURED = 4


@dataclass(frozen=True, kw_only=True)
class Size:
    """The scale of a reproduction.

    Attributes
    ----------
    shrink
        Every layer has this many times fewer neurons than the paper's.
    batches
        The batches that a dictionary of over `WIDE` neurons learns from. None takes the default.
    tuned
        How many neurons are studied in the LCA and in each autoencoder.
    curved
        How many neurons are studied at each overcompleteness.
    planes
        How many planes of each kind each of those neurons gets.
    images
        For each data set, the images that the paper's attack gets.
    compared
        The inputs of each comparison under minimal attacks.
    seeds
        How many training seeds those comparisons cover.
    effort
        The effort of the minimal attacks.
    steps
        The most steps that the paper's attack takes.
    training
        Options of `train`. Those under "learning" are for every dictionary, and those under "fitting" for
        every other network. A key such as "mnist/lca2" or "robust/lca2" is for that network alone.
    """

    shrink: int = 1
    batches: int | None
    tuned: int = WIDTH
    curved: int
    planes: int = 1
    images: dict[str, int]
    compared: int
    seeds: int = 3
    effort: float = 1
    steps: int = 500
    training: dict[str, TrainingOptions] = field(default_factory=dict)


def _training(scale: int) -> dict[str, TrainingOptions]:
    """Return the options of the networks that depart from their defaults, for runs `scale` times as long.

    Step sizes and weight decay were chosen on the last tenth of the training set, and lengths by their cost.
    """
    control: TrainingOptions = {"epochs": 100 * scale, "batch_size": 500}
    return {
        "gray-cifar10/mlp2": control,
        "gray-cifar10/mlp3": control,
        "gray-cifar10/lca2": {"step_size": 3e-3, "views": 2 * scale, "epochs": 4},
        "gray-cifar10/lca3": {
            "step_size": 3e-3,
            "views": 4 * scale,
            "epochs": 6,
            "batch_size": 500,
            "weight_decay": 0.3,
        },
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


def measure(workspace: Workspace, sources: Mapping[str, Any], size: Size, seed: int) -> dict[str, Any]:
    """Train every network and run every experiment.

    Returns "pairs" (the paper's attack on each LCA classifier and its control), "models", "overcomplete"
    and "classifier" (studies of neurons), and "plain" and "robust" (one comparison for each seed).
    """
    lab = _Experiments(workspace, sources, size, seed)
    pairs = {
        (data, depth, width): lab.attack_pair(data, depth, width)
        for data, widths in THRESHOLDS.items()
        for width in widths
        for depth in (2, 3)
    }
    models = {
        kind: lab.study_neurons(kind, lab.network("vanhateren", kind, WIDTH), size.tuned)
        for kind in AUTOENCODERS
    }
    models["lca"] = lab.study_neurons("lca", lab.dictionary("vanhateren", WIDTH), size.tuned)
    overcomplete = {
        times: lab.study_neurons(f"{times}x", lab.dictionary("vanhateren", width), size.curved, size.planes)
        for times, width in OVERCOMPLETE.items()
    }
    by_seed = [replace(lab, seed=each) for each in range(seed, seed + size.seeds)]
    return {
        "pairs": pairs,
        "models": models,
        "overcomplete": overcomplete,
        "classifier": lab.study_classifier(),
        "plain": [each.compare_pair(robust=False) for each in by_seed],
        "robust": [each.compare_pair(robust=True) for each in by_seed],
    }


@dataclass(frozen=True)
class _Experiments:
    """The networks and experiments of one seed. Widths are the paper's, before `Size.shrink`."""

    workspace: Workspace
    sources: Mapping[str, Any]
    size: Size
    seed: int

    def dictionary(self, data: str, width: int) -> Path:
        """Learn an LCA alone unless that has been done, and return its file."""
        name = f"{data}-dictionary-{width}-seed{self.seed}"
        options: TrainingOptions = {
            "neurons": width // self.size.shrink,
            "batches": self.size.batches if width > WIDE else None,
            "threshold": THRESHOLDS.get(data, {}).get(width, SCENE_THRESHOLD),
            "seed": self.seed,
        }
        options.update(self.size.training.get("learning", {}))
        self.workspace.network(name, "dictionary", self.sources[data], **options)
        return self.workspace.file(name)

    def network(self, data: str, kind: str, width: int, robust: bool = False) -> nn.Module:
        """Train or load a classifier or an autoencoder. A `robust` one is trained adversarially."""
        options: TrainingOptions = {"budget": BUDGET if robust else None, "seed": self.seed}
        options.update(self.size.training.get("fitting", {}))
        options.update(self.size.training.get(f"{'robust' if robust else data}/{kind}", {}))
        if kind.startswith("lca"):
            options["dictionary"] = self.dictionary(data, width)
        else:
            options["neurons"] = width // self.size.shrink
        name = f"{data}-{kind}-{width}{'-robust' if robust else ''}-seed{self.seed}"
        return self.workspace.network(name, kind, self.sources[data], **options)

    def pair(self, data: str, depth: int, width: int, robust: bool = False) -> dict[str, nn.Module]:
        """Train or load an LCA classifier and its control network."""
        kinds = {CONTROL: f"mlp{depth}", LCA: f"lca{depth}"}
        return {name: self.network(data, kind, width, robust) for name, kind in kinds.items()}

    def attack_pair(self, data: str, depth: int, width: int) -> dict[str, Any]:
        """Run the paper's attack on both calibrated networks, with the same inputs and target classes."""
        models = self.pair(data, depth, width)
        source = self.sources[data]
        x, y = source.x_test, source.y_test
        tested, held_out = shuffled(source, self.seed).chunk(2)
        method = SignDescent(step_size=STEP_SIZES[data], steps=self.size.steps)
        found = {}
        with self.workspace.stage(f"pair-{data}-{depth}-{width}"):
            rows = correct(source, list(models.values()), tested, self.size.images[data])
            for name, model in models.items():
                calibration = calibrate(model, x[held_out], y[held_out], test=(x[tested], y[tested]))
                adv = attack(
                    model,
                    x[rows],
                    y[rows],
                    method,
                    target="random",
                    confidence=CONFIDENCE,
                    temperature=calibration.temperature,
                    fallback=False,  # the paper measures the path of this one attack
                    seed=self.seed,
                )
                found[name] = {
                    "accuracy": networks.describe(model)["accuracy"],
                    "calibration": calibration,
                    "squared": adv.distance.double().square() / x[0].numel(),
                    "examples": adv[:PICTURED],
                    "classes": list(source.classes),
                }
        return found

    def study_neurons(self, name: str, model: nn.Module | Path, count: int, planes: int = 1) -> Neurons:
        """Measure the curvature and selectivity of some neurons that were trained on natural scenes."""
        scenes = self.sources["vanhateren"]
        with self.workspace.stage(f"neurons-{name}"):
            return self._neurons(model, scenes, neurons=count, planes=planes)

    def study_classifier(self) -> Neurons:
        """Study two neurons of the MNIST classifier, for the attack path that Figure 6 shows."""
        model = self.network("mnist", "lca2", WIDTH)
        mnist = self.sources["mnist"]
        with self.workspace.stage("neurons-mnist"):
            return self._neurons(model, mnist, neurons=2, planes=1, samples=100)

    def _neurons(self, model: nn.Module | Path, data: Any, **options: Any) -> Neurons:
        """Study one layer without the standard battery, which the paper does not have."""
        found = neurons(model, data, battery=False, seed=self.seed, device=self.workspace.device, **options)
        return cast(Neurons, found)

    def compare_pair(self, robust: bool) -> Comparison:
        """Compare the two-layer MNIST networks under minimal attacks. Only the plain ones are traced."""
        models = self.pair("mnist", 2, WIDTH, robust)
        with self.workspace.stage(f"compare{'-robust' if robust else ''}-seed{self.seed}"):
            return compare(
                models,
                self.sources["mnist"],
                samples=self.size.compared,
                effort=self.size.effort,
                references=0 if robust else None,
                seed=self.seed,
                device=self.workspace.device,
            )
