"""From raw data to one report on a paper."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.storage import PathLike
from advgeom.core.validation import require_count
from advgeom.core.version import __version__
from advgeom.data import home, load, natural_patches
from advgeom.models.devices import Device, as_device
from advgeom.papers.inputs import stand_ins
from advgeom.papers.paiton2020 import claims as selectivity_claims
from advgeom.papers.paiton2020 import experiments as selectivity
from advgeom.papers.pocos2022 import claims as proximity_claims
from advgeom.papers.pocos2022 import experiments as proximity
from advgeom.papers.result import Reproduction
from advgeom.papers.shelf import RECIPE, Shelf
from advgeom.runtime import folder

PAPERS: dict[str, Any] = {
    "proximity": (proximity, proximity_claims, ("mnist", "cifar10")),
    "selectivity": (selectivity, selectivity_claims, ("vanhateren", "mnist", "gray-cifar10")),
}


def reproduce(
    paper: str, *, out: PathLike, size: str = "standard", device: Device = "auto", seed: int = 0
) -> Reproduction:
    """Run a paper's experiments, test its claims, and write the report.

    paper: "proximity" (Pócoš, Bečková and Farkaš 2022) or "selectivity" (Paiton et al. 2020).
    size: "smoke" shows within a minute, on stand-in data, that everything runs. "standard" suits a CPU,
    and "paper" is the full scale.
    out: the folder for the report, the networks and each finished stage.
    The same call goes on from the stages that are there.
    """
    if paper not in PAPERS:
        raise AdvgeomError(f"There is no paper {paper!r}. Choose from: {', '.join(PAPERS)}.")
    recipe, claims, names = PAPERS[paper]
    if size not in recipe.SIZES:
        raise AdvgeomError(f"There is no size {size!r}. Choose from: {', '.join(recipe.SIZES)}.")
    require_count("seed", seed, 0)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise AdvgeomError(
            "A reproduction is mostly training, which one process does. Start it without torchrun."
        )
    settings = {
        "version": __version__,
        "paper": paper,
        "size": size,
        "seed": seed,
        **asdict(recipe.SIZES[size]),
    }
    with progress("Loading", None):
        sources = stand_ins() if size == "smoke" else {name: _source(name, settings) for name in names}
    with folder.running(out, overwrite=Path(out, RECIPE).exists()):
        shelf = Shelf(out, settings, as_device(device) or torch.device("cpu"))
        found = recipe.measure(shelf, sources, recipe.SIZES[size], seed)
        result = Reproduction(
            paper=paper,
            size=size,
            claims=claims.CLAIMS,
            cases={claim: [case._asdict() for case in cases] for claim, cases in claims.cases(found).items()},
            tables=claims.tables(found),
            measurements=found,
            seconds=shelf.seconds,
            settings=settings,
        )
        folder.write(out, result)
    return result


def _source(name: str, settings: dict[str, Any]) -> Any:
    """Scenes are the one input that differs between users, so their names join the settings."""
    if name != "vanhateren":
        return load(name)
    natural_patches(n=1)  # says so now if there are none
    settings["scenes"] = sorted(file.name for file in (home() / name).glob("[!.]*"))
    return name
