"""`reproduce`: from raw data to one report on a paper."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from advgeom.core import results
from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.storage import PathLike
from advgeom.core.validation import require_count
from advgeom.core.version import __version__
from advgeom.data import Source, home, load, natural_patches
from advgeom.models.devices import Device, as_device
from advgeom.papers.inputs import smoke_data
from advgeom.papers.paiton2020 import claims as selectivity_claims
from advgeom.papers.paiton2020 import experiments as selectivity
from advgeom.papers.pocos2022 import claims as proximity_claims
from advgeom.papers.pocos2022 import experiments as proximity
from advgeom.papers.result import Reproduction
from advgeom.papers.workspace import RECIPE, Workspace
from advgeom.runtime import folder
from advgeom.training.sparse_coding import SCENES


class Paper(NamedTuple):
    """Where a paper's parts are defined.

    Attributes
    ----------
    experiments
        The module with `SIZES`, and with `measure`, which returns the measurements.
    claims
        The module with `CLAIMS`, and with `cases` and `tables`, which read those measurements.
    data
        The names of the data sets that the experiments need.
    """

    experiments: ModuleType
    claims: ModuleType
    data: tuple[str, ...]


PAPERS = {
    "proximity": Paper(proximity, proximity_claims, ("mnist", "cifar10")),
    "selectivity": Paper(selectivity, selectivity_claims, (SCENES, "mnist", "gray-cifar10")),
}


def reproduce(
    paper: str, *, out: PathLike, size: str = "standard", device: Device = "auto", seed: int = 0
) -> Reproduction:
    """Run a paper's experiments, test its claims, and write the report.

    Parameters
    ----------
    paper
        "proximity" (Pócoš, Bečková and Farkaš 2022) or "selectivity" (Paiton et al. 2020).
    out
        The folder for the report and the trained networks. The same call goes on where an interrupted one
        stopped. In a finished folder it returns the stored results, and writes their report again.
    size
        "smoke" shows within a minute, on small sets made from the bundled digits, that everything runs.
        "standard" suits a CPU, and "paper" is the full scale.
    device
        Where the networks are trained and run.
    seed
        The seed of the networks, the samples and the attacks.

    Returns
    -------
    Reproduction
        The verdict on each claim, the paper's tables, and the measurements.

    Raises
    ------
    AdvgeomError
        If the paper or size is unknown, its data is missing, `out` holds another run, or the call is made
        under `torchrun`.
    """
    _validate(paper, size, seed)
    settings = {"version": __version__, "paper": paper, "size": size, "seed": seed}
    settings |= asdict(PAPERS[paper].experiments.SIZES[size])
    with progress("Loading", None):
        sources = smoke_data() if size == "smoke" else {name: _source(name) for name in PAPERS[paper].data}
    if size != "smoke" and SCENES in sources:  # Scenes are the one input that differs between users.
        settings["scenes"] = sorted(file.name for file in (home() / SCENES).glob("[!.]*"))

    with folder.running(out, overwrite=Path(out, RECIPE).exists()):
        workspace = Workspace(out, settings, as_device(device) or torch.device("cpu"))
        result = _stored_result(out)
        if result is None:
            result = _measure(workspace, sources, settings)
        folder.write(out, result)
    return result


def _validate(paper: str, size: str, seed: int) -> None:
    if paper not in PAPERS:
        raise AdvgeomError(f"There is no paper {paper!r}. Choose from: {', '.join(PAPERS)}.")
    sizes = PAPERS[paper].experiments.SIZES
    if size not in sizes:
        raise AdvgeomError(f"There is no size {size!r}. Choose from: {', '.join(sizes)}.")
    require_count("seed", seed, 0)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise AdvgeomError(
            "A reproduction is mostly training, which one process does. Start it without torchrun."
        )


def _source(name: str) -> Source:
    """Load a data set now, so that a missing one is reported before any training. Scenes stay a name."""
    if name != SCENES:
        return load(name)
    natural_patches(n=1)
    return name


def _stored_result(out: PathLike) -> Reproduction | None:
    with suppress(AdvgeomError):
        stored = results.load(Path(out, folder.RESULTS))
        if isinstance(stored, Reproduction):
            return stored
    return None


def _measure(workspace: Workspace, sources: Mapping[str, Source], settings: dict[str, Any]) -> Reproduction:
    experiments, claims, _ = PAPERS[settings["paper"]]
    found = experiments.measure(workspace, sources, experiments.SIZES[settings["size"]], settings["seed"])
    return Reproduction(
        paper=settings["paper"],
        size=settings["size"],
        claims=claims.CLAIMS,
        cases={claim: [case._asdict() for case in cases] for claim, cases in claims.cases(found).items()},
        tables=claims.tables(found),
        measurements=found,
        seconds=workspace.seconds,
        settings=settings,
    )
