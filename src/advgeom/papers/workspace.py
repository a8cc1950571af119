"""The folder of one reproduction: the recipe that it belongs to, and the networks trained so far.

Measurements are not stored here. They run under the folder's `Runner`, which saves their chunks.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict, Unpack

import torch
from torch import nn

from advgeom import networks
from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.storage import PathLike, write_atomically
from advgeom.data import Source
from advgeom.training.recipes import train

RECIPE = "recipe.json"
# `train` records one of these last, so a network without any was saved by a run that failed.
MEASURES = frozenset({"accuracy", "energy", "unexplained"})


class TrainingOptions(TypedDict, total=False):
    """The options of `train` that the papers set."""

    epochs: int | None
    step_size: float
    batch_size: int
    weight_decay: float
    flip: bool | None
    budget: float | None
    steps: int
    neurons: int
    threshold: float
    lca_steps: int
    batches: int | None
    group_size: int
    dictionary: PathLike
    views: int
    seed: int


class Workspace:
    """A folder whose content all belongs to one recipe.

    Parameters
    ----------
    out
        The folder.
    recipe
        The paper, size, seed and any scenes, as JSON values. They are kept in `recipe.json`.
    device
        Where the networks are trained and run.

    Attributes
    ----------
    seconds
        The processor time that each stage has taken in this run, by the stage's name and seed.

    Raises
    ------
    AdvgeomError
        If the folder belongs to another recipe. Another version of advgeom may go on in it.
    """

    def __init__(self, out: PathLike, recipe: dict[str, Any], device: torch.device) -> None:
        self.out = Path(out)
        self.device = device
        self.seconds: dict[str, float] = {}
        file = self.out / RECIPE
        stored = _read(file) if file.exists() else recipe
        if stored is None or any(stored.get(key, value) != value for key, value in recipe.items()):
            raise AdvgeomError(
                f"{out} holds a run with another paper, size, seed or data. Choose another --out."
            )
        write_atomically(file, json.dumps(stored | recipe, indent=2) + "\n")

    @contextmanager
    def stage(self, name: str, seed: int) -> Iterator[None]:
        """Show and time one measurement."""
        name = f"{name}-seed{seed}"
        began = time.process_time()
        with progress(name, None):
            yield
        self.seconds[name] = round(time.process_time() - began, 2)

    def file(self, network: str) -> Path:
        """Return the path of a network's file, which the other commands take too."""
        return self.out / "networks" / f"{network}.safetensors"

    def network(
        self, name: str, architecture: str, data: Source, **options: Unpack[TrainingOptions]
    ) -> nn.Module:
        """Load the network of this name, or train and save it if its file is missing or damaged."""
        with suppress(AdvgeomError):
            network = networks.load(self.file(name))
            if MEASURES & networks.describe(network).keys():
                return network.to(self.device)
        with progress(name, None):
            network = train(
                architecture, data, out=self.file(name), overwrite=True, device=self.device, **options
            )
        return network.to(self.device)


def _read(file: Path) -> dict[str, Any] | None:
    """Return the recipe in a file, or None if it holds something else."""
    try:
        stored = json.loads(file.read_text("utf-8"))
    except ValueError:
        return None
    return stored if isinstance(stored, dict) and "paper" in stored else None
