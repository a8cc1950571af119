"""Running one part of the reproduction of Paiton et al. (2020)."""

from collections.abc import Callable, Mapping
from typing import Any

from advgeom.papers.paiton2020 import learning_curves, neuron_models, predictions
from advgeom.papers.paiton2020.lab import Lab
from advgeom.papers.paiton2020.sizes import DATA, SIZES, Size
from advgeom.papers.workspace import Workspace

__all__ = ["DATA", "SIZES", "measure"]

PARTS: dict[str, Callable[[Lab], Any]] = {
    "neurons": Lab.study_scenes,
    "mnist": lambda lab: {"pairs": lab.attack_pairs("mnist"), "classifier": lab.study_classifier()},
    "cifar10": lambda lab: {"pairs": lab.attack_pairs("gray-cifar10")},
    "curves": learning_curves.measure,
    "minimal": lambda lab: lab.compare_pair(robust=False),
    "adversarial": lambda lab: lab.compare_pair(robust=True),
    "labels": predictions.labels_only,
    "corruptions": predictions.corrupted,
    "meaningful": predictions.progress_toward_target,
    "curvature": neuron_models.measure,
    "convolutional": predictions.convolutional,
}


def measure(part: str, workspace: Workspace, sources: Mapping[str, Any], size: Size, seed: int) -> Any:
    """Train the networks that one part needs with one seed, unless that is done, and run its experiments."""
    return PARTS[part](Lab(workspace, sources, size, seed))
