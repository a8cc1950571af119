"""The networks of Paiton et al. (2020), the paper's measurements on them, and minimal attacks."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from advgeom import networks
from advgeom.attacks import SignDescent, attack, calibrate
from advgeom.data import Data
from advgeom.papers.inputs import correct, shuffled
from advgeom.papers.paiton2020.sizes import WIDTH, Size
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


@dataclass(frozen=True)
class Lab:
    """The networks and experiments of one seed. Widths are the paper's, before `Size.shrink`."""

    workspace: Workspace
    sources: Mapping[str, Any]
    size: Size
    seed: int

    def stage(self, name: str) -> AbstractContextManager[None]:
        """Show and time one measurement."""
        return self.workspace.stage(name, self.seed)

    def options(self, *kinds: str) -> TrainingOptions:
        """Return the seed, and the options of `train` that the size sets under these keys."""
        options: TrainingOptions = {"seed": self.seed}
        for kind in kinds:
            options.update(self.size.training.get(kind, {}))
        return options

    def inputs(self, data: Data, models: Mapping[str, nn.Module], count: int) -> tuple[Tensor, Tensor]:
        """Draw test inputs that all the models classify correctly, and return them with their labels."""
        rows = correct(data, list(models.values()), shuffled(data, self.seed), count)
        return data.x_test[rows], data.y_test[rows]

    def temperature(self, data: Data, model: nn.Module) -> float:
        """Calibrate a model on the half of the test set that `inputs` draws from last."""
        _, held_out = shuffled(data, self.seed).chunk(2)
        return calibrate(model, data.x_test[held_out], data.y_test[held_out]).temperature

    def dictionary(self, data: str, width: int) -> Path:
        """Learn an LCA alone unless that has been done, and return its file."""
        name = f"{data}-dictionary-{width}-seed{self.seed}"
        options: TrainingOptions = {
            "neurons": width // self.size.shrink,
            "batches": self.size.batches if width > WIDE else None,
            "threshold": THRESHOLDS.get(data, {}).get(width, SCENE_THRESHOLD),
        }
        options.update(self.options("learning"))
        self.workspace.network(name, "dictionary", self.sources[data], **options)
        return self.workspace.file(name)

    def network(
        self, data: str, kind: str, width: int, robust: bool = False, epochs: int | None = None
    ) -> nn.Module:
        """Train or load a classifier or an autoencoder.

        A `robust` one is trained adversarially. `epochs` replaces the usual length, and joins the name.
        """
        options = self.options("fitting", f"{'robust' if robust else data}/{kind}")
        options["budget"] = BUDGET if robust else None
        name = f"{data}-{kind}-{width}{'-robust' if robust else ''}"
        if epochs is not None:
            options["epochs"] = epochs
            name += f"-{epochs}epochs"
        if kind.startswith("lca"):
            options["dictionary"] = self.dictionary(data, width)
        else:
            options["neurons"] = width // self.size.shrink
        return self.workspace.network(f"{name}-seed{self.seed}", kind, self.sources[data], **options)

    def pair(self, data: str, depth: int, width: int, robust: bool = False) -> dict[str, nn.Module]:
        """Train or load an LCA classifier and its control network."""
        return {
            CONTROL: self.network(data, f"mlp{depth}", width, robust, self.size.control_epochs.get(data)),
            LCA: self.network(data, f"lca{depth}", width, robust),
        }

    def attack_pairs(self, data: str) -> dict[tuple[str, int, int], Any]:
        """Run the paper's attack at both depths and both widths."""
        found = {}
        for width, depth in product(THRESHOLDS[data], (2, 3)):
            models = self.pair(data, depth, width)
            with self.stage(f"pair-{data}-{depth}-{width}"):
                found[data, depth, width] = self.papers_attack(data, models)
        return found

    def papers_attack(self, data: str, models: Mapping[Any, nn.Module]) -> dict[Any, Any]:
        """Calibrate each network and run the paper's attack, with the same inputs and target classes."""
        source = self.sources[data]
        x, y = source.x_test, source.y_test
        tested, held_out = shuffled(source, self.seed).chunk(2)
        rows = correct(source, list(models.values()), tested, self.size.images[data])
        method = SignDescent(step_size=STEP_SIZES[data], steps=self.size.steps)
        found = {}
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

    def study_scenes(self) -> dict[str, Any]:
        """Study the paper's four "models" of natural scenes, and the LCA as it grows "overcomplete"."""
        size = self.size
        models = {
            kind: self.study_neurons(kind, self.network("vanhateren", kind, WIDTH), size.tuned)
            for kind in AUTOENCODERS
        }
        models["lca"] = self.study_neurons("lca", self.dictionary("vanhateren", WIDTH), size.tuned)
        overcomplete = {
            times: self.study_neurons(
                f"{times}x", self.dictionary("vanhateren", width), size.curved, size.planes
            )
            for times, width in OVERCOMPLETE.items()
        }
        return {"models": models, "overcomplete": overcomplete}

    def study_neurons(self, name: str, model: nn.Module | Path, count: int, planes: int = 1) -> Neurons:
        """Measure the curvature and selectivity of some neurons that were trained on natural scenes."""
        scenes = self.sources["vanhateren"]
        with self.stage(f"neurons-{name}"):
            return self._neurons(model, scenes, neurons=count, planes=planes)

    def study_classifier(self) -> Neurons:
        """Study two neurons of the MNIST classifier, for the attack path that Figure 6 shows."""
        model = self.network("mnist", "lca2", WIDTH)
        mnist = self.sources["mnist"]
        with self.stage("neurons-mnist"):
            return self._neurons(model, mnist, neurons=2, planes=1, samples=100)

    def _neurons(self, model: nn.Module | Path, data: Any, **options: Any) -> Neurons:
        """Study one layer without the standard battery, which the paper does not have."""
        found = neurons(model, data, battery=False, seed=self.seed, device=self.workspace.device, **options)
        return cast(Neurons, found)

    def compare_pair(self, robust: bool) -> Comparison:
        """Compare the two-layer MNIST networks under minimal attacks. Only the plain ones are traced."""
        models = self.pair("mnist", 2, WIDTH, robust)
        with self.stage(f"compare{'-robust' if robust else ''}"):
            return compare(
                models,
                self.sources["mnist"],
                samples=self.size.compared,
                effort=self.size.effort,
                references=0 if robust else None,
                seed=self.seed,
                device=self.workspace.device,
            )
