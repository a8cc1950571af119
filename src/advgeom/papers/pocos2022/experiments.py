"""The measurements of Pócoš, Bečková and Farkaš (2022), and the same at equal confidence."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from advgeom import networks
from advgeom.attacks import (
    PGD,
    CarliniWagner,
    ElasticNet,
    GreedyPixel,
    Method,
    Minimal,
    attack,
    calibrate,
    rubbish,
)
from advgeom.attacks.result import Adversarial
from advgeom.data import Data
from advgeom.manifold import Entanglement, Trace, entanglement, trace
from advgeom.manifold.maps import has_umap
from advgeom.papers.inputs import correct, shuffled
from advgeom.papers.workspace import Workspace
from advgeom.threat.norms import NORMS

# Each network is one part of the reproduction. These are its data set, and the layers at which it is traced.
DATA = {"fc": ("mnist",), "conv": ("mnist",), "vgg": ("cifar10",)}
LAYERS = {
    "fc": ["input", "fc1", "relu1", "fc2", "relu2", "logits"],
    "conv": ["input", "conv1", "relu1", "conv2", "relu2", "logits"],
    "vgg": ["input", *(f"relu{i}" for i in range(1, 8)), "logits"],
}
# PGD's largest Linf budget in hundredths, from the paper.
LARGEST_BUDGET = {"mnist": 15, "cifar10": 5}
# The budget whose examples stand for Linf beside the other norms, in hundredths, from Polaško's code.
LINF_BUDGET = {"mnist": 12, "cifar10": 4}
# Each PGD budget in the sweep gets this many times fewer images than an attack, as there are many budgets.
SWEEP_SHRINK = 8
# Each kind of rubbish gets this many times fewer inputs than an attack has images.
RUBBISH_SHRINK = 2
# A pair of classes gets inputs as if at least this share of them fell into it, which bounds the cost.
LEAST_PAIR_RATE = 0.1
# The examples of each set whose projected images are stored, to choose the page's pictures from.
PROJECTED_IMAGES = 8
# The calibrated confidence that all attacks must reach in the comparison at equal confidence.
CONFIDENCE = 0.95


@dataclass(frozen=True, kw_only=True)
class Size:
    """The scale of a reproduction.

    Attributes
    ----------
    images
        For each data set, the images that each attack gets.
    pairs
        How many pairs of an original and a predicted class are traced apart.
    per_pair
        About how many examples each attack should find for such a pair.
    k
        The number of nearest neighbours.
    seeds
        For each network, how many training seeds it gets by default.
    equal_images
        The images that each attack gets in the comparison at equal confidence, on MNIST.
    epochs
        The epochs of training. None takes each network's default.
    effort
        The effort of the minimal attacks.
    maps
        Whether the layers are mapped, which needs umap-learn too.
    """

    images: dict[str, int]
    pairs: int = 2
    per_pair: int = 100
    k: int = 100
    seeds: dict[str, int]
    equal_images: int
    epochs: int | None = None
    effort: float = 1
    maps: bool = True


SIZES = {
    "smoke": Size(
        images={"mnist": 24, "cifar10": 16},
        pairs=1,
        per_pair=3,
        k=5,
        seeds=dict.fromkeys(DATA, 1),
        equal_images=8,
        epochs=4,
        effort=0.1,
        maps=False,
    ),
    "standard": Size(
        images={"mnist": 1024, "cifar10": 320}, seeds={"fc": 3, "conv": 3, "vgg": 1}, equal_images=128
    ),
    "paper": Size(
        images={"mnist": 2048, "cifar10": 2048}, pairs=3, seeds=dict.fromkeys(DATA, 3), equal_images=2048
    ),
}


def measure(
    part: str, workspace: Workspace, sources: Mapping[str, Data], size: Size, seed: int
) -> dict[str, Any]:
    """Train one network, and return its examples and traces. On MNIST, those at "equal" confidence too."""
    (source,) = DATA[part]
    flip = True if part == "vgg" else None
    data = sources[source]
    model = workspace.network(f"{part}-seed{seed}", part, data, epochs=size.epochs, flip=flip, seed=seed)
    study = _Study(workspace, part, source, model, data, size, seed)
    return study.as_in_paper() | ({"equal": study.at_equal_confidence()} if source == "mnist" else {})


@dataclass(frozen=True)
class _Study:
    """The experiments on one trained network."""

    workspace: Workspace
    name: str
    source: str
    model: nn.Module
    data: Data
    size: Size
    seed: int

    def as_in_paper(self) -> dict[str, Any]:
        """Make the paper's examples and rubbish, and trace the examples through the layers."""
        count = self.size.images[self.source]
        rows = correct(self.data, [self.model], shuffled(self.data, self.seed))
        attacks = {key: self._attack(key, method, rows[:count]) for key, method in self._methods().items()}
        budgets = self._budget_sweep(rows[: count // SWEEP_SHRINK])
        rubbish_sets = self._rubbish(count // RUBBISH_SHRINK)
        pairs = _commonest(attacks, self.size.pairs)

        sets: dict[Any, Adversarial] = {**attacks, **budgets}
        for original, predicted in pairs:
            for key, adv in attacks.items():
                sets[original, predicted, key] = self._pair_examples(key, adv, rows, original, predicted)
        with self._stage("trace"):
            traces = self._trace(sets, images=PROJECTED_IMAGES)
        return {
            "data": self.data.name,
            "classes": list(self.data.classes),
            "accuracy": networks.describe(self.model)["accuracy"],
            "attacks": attacks,
            "budgets": budgets,
            "rubbish": rubbish_sets,
            "pairs": pairs,
            "traces": traces,
            "clean": self._clean_control(attacks["l2"]),
            "entanglement": self._entanglement(attacks, rubbish_sets, rows[:count]),
        }

    def at_equal_confidence(self) -> dict[str, Trace]:
        """Trace the smallest examples in each norm that reach one calibrated confidence."""
        x, y = self.data.x_test, self.data.y_test
        tested, held_out = shuffled(self.data, self.seed).chunk(2)
        with self._stage("equal"):
            temperature = calibrate(self.model, x[held_out], y[held_out]).temperature
            rows = correct(self.data, [self.model], tested, self.size.equal_images)
            sets = {
                key: attack(
                    self.model,
                    x[rows],
                    y[rows],
                    Minimal(norm=norm, effort=self.size.effort),
                    confidence=CONFIDENCE,
                    temperature=temperature,
                    seed=self.seed,
                )
                for key, norm in NORMS.items()
            }
            return self._trace(sets, images=0)

    def _stage(self, name: str) -> AbstractContextManager[None]:
        return self.workspace.stage(f"{self.name}-{name}", self.seed)

    def _methods(self) -> dict[str, Method]:
        linf = _pgd(LINF_BUDGET[self.source])
        return {"l0": GreedyPixel(), "l1": ElasticNet(), "l2": CarliniWagner(), "linf": linf}

    def _attack(self, stage: str, method: Method, rows: Tensor) -> Adversarial:
        with self._stage(stage):
            return attack(
                self.model,
                self.data.x_test[rows],
                self.data.y_test[rows],
                method,
                fallback=False,
                seed=self.seed,
            )

    def _budget_sweep(self, rows: Tensor) -> dict[float, Adversarial]:
        hundredths = range(1, LARGEST_BUDGET[self.source] + 1)
        return {each / 100: self._attack(f"pgd{each}", _pgd(each), rows) for each in hundredths}

    def _rubbish(self, count: int) -> dict[tuple[str, bool], Adversarial]:
        """Turn both kinds of noise into confident inputs, with and without a target class."""
        sets: dict[tuple[str, bool], Adversarial] = {}
        for start in ("uniform", "pixels"):
            for targeted in (True, False):
                with self._stage(f"rubbish-{start}-{'targeted' if targeted else 'free'}"):
                    sets[start, targeted] = rubbish(
                        self.model, self.data.x_train, n=count, start=start, targeted=targeted, seed=self.seed
                    )
        return sets

    def _pair_examples(
        self, key: str, adv: Adversarial, rows: Tensor, original: int, predicted: int
    ) -> Adversarial:
        """Attack enough inputs of one class that about `per_pair` go to another, at the rate in `adv`."""
        rate = float((adv.predicted[adv.labels == original] == predicted).double().mean())
        needed = math.ceil(self.size.per_pair / max(rate, LEAST_PAIR_RATE))
        of_class = rows[self.data.y_test[rows] == original]
        found = self._attack(f"{key}-{original}-{predicted}", self._methods()[key], of_class[:needed])
        return found[found.predicted == predicted]

    def _trace(self, sets: dict[Any, Adversarial], images: int) -> dict[Any, Trace]:
        return trace(
            self.model,
            sets,
            reference=(self.data.x_train, self.data.y_train),
            layers=LAYERS[self.name],
            k=self.size.k,
            controls=0,
            images=images,
            seed=self.seed,
        )

    def _entanglement(
        self, attacks: dict[str, Adversarial], rubbish_sets: dict[Any, Adversarial], attacked: Tensor
    ) -> Entanglement:
        """Place the examples and the targeted rubbish among the test inputs that were not attacked."""
        others = torch.ones(len(self.data.y_test), dtype=torch.bool).index_fill(0, attacked, False)
        rows = others.nonzero()[:, 0]
        targeted_rubbish = {start: adv for (start, targeted), adv in rubbish_sets.items() if targeted}
        with self._stage("entanglement"):
            return entanglement(
                self.model,
                attacks | targeted_rubbish,
                reference=(self.data.x_test[rows], self.data.y_test[rows]),
                layers=LAYERS[self.name],
                maps=self.size.maps and has_umap(),
                seed=self.seed,
            ).renumbered(rows)

    def _clean_control(self, adv: Adversarial) -> Trace:
        """Trace the clean inputs behind some examples, at the first hidden layer."""
        reference = self.data.x_train, self.data.y_train
        with self._stage("controls"):
            path = trace(
                self.model,
                adv,
                reference=reference,
                layers="relu1",
                k=self.size.k,
                controls=None,
                seed=self.seed,
            )
        return path.controls["clean"]


def _pgd(hundredths: int) -> Method:
    return PGD(hundredths / 100, keep="strongest")


def _commonest(attacks: dict[str, Adversarial], count: int) -> list[tuple[int, int]]:
    """Find the (original, predicted) pairs with the most examples under the attack that finds the fewest."""
    tallies = [
        Counter((row["label"], row["predicted"]) for row in adv.rows() if row["success"])
        for adv in attacks.values()
    ]
    counts = {pair: sorted(tally[pair] for tally in tallies) for pair in sorted(sum(tallies, Counter()))}
    return sorted(counts, key=counts.__getitem__, reverse=True)[:count]
