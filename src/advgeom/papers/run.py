"""`reproduce`: from raw data to one report on a paper."""

import os
from collections.abc import Mapping, Sequence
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
from advgeom.papers.result import Reproduction, Table
from advgeom.papers.workspace import RECIPE, Workspace
from advgeom.runtime import folder
from advgeom.training.sparse_coding import SCENES


class Paper(NamedTuple):
    """Where a paper's parts are defined.

    Attributes
    ----------
    experiments
        The module with `SIZES`, with `DATA`, which names the data sets of each part, and with `measure`,
        which runs one part with one training seed.
    claims
        The module with `CLAIMS`, and with `cases` and `tables`, which read what `measure` returns.
    """

    experiments: ModuleType
    claims: ModuleType


PAPERS = {
    "proximity": Paper(proximity, proximity_claims),
    "selectivity": Paper(selectivity, selectivity_claims),
}


def reproduce(
    paper: str,
    *,
    out: PathLike,
    size: str = "standard",
    only: str | Sequence[str] | None = None,
    seeds: int | None = None,
    device: Device = "auto",
    seed: int = 0,
) -> Reproduction:
    """Run a paper's experiments, test its claims, and write the report.

    Parameters
    ----------
    paper
        "proximity" (Pócoš, Bečková and Farkaš 2022) or "selectivity" (Paiton et al. 2020).
    out
        The folder for the report and the trained networks. The same call goes on where an interrupted one
        stopped. Parts and seeds that the folder already holds are not measured again, and the report covers
        them too.
    size
        "smoke" shows within a minute, on small sets made from the bundled digits, that everything runs.
        "standard" suits a CPU, and "paper" is the full scale.
    only
        The parts to run, as a list or with commas between them. The default is all. "proximity" has "fc",
        "conv" and "vgg". "selectivity" has the paper's "neurons", "mnist" and "cifar10", and the new
        "curves", "minimal", "adversarial", "labels", "corruptions", "meaningful", "curvature" and
        "convolutional".
    seeds
        How many training seeds each part gets. A claim needs three to be settled. That is the default, except
        at the size "smoke" and for the costliest parts at "standard", which get one.
    device
        Where the networks are trained and run.
    seed
        The first seed of the networks, the samples and the attacks.

    Returns
    -------
    Reproduction
        The verdict on each claim, the paper's tables, and the measurements.

    Raises
    ------
    AdvgeomError
        If the paper, size or a part is unknown, data is missing, `out` holds another run, or the call is
        made under `torchrun`.
    """
    _validate(paper, size, seeds, seed)
    experiments = PAPERS[paper].experiments
    scale = experiments.SIZES[size]
    wanted = {part: seeds or scale.seeds[part] for part in _parts(only, list(experiments.DATA))}
    names = dict.fromkeys(name for part in wanted for name in experiments.DATA[part])
    with progress("Loading", None):
        sources = smoke_data() if size == "smoke" else {name: _source(name) for name in names}
    recipe: dict[str, Any] = {"paper": paper, "size": size, "seed": seed}
    if size != "smoke" and SCENES in sources:  # Scenes are the one input that differs between users.
        recipe["scenes"] = sorted(file.name for file in (home() / SCENES).glob("[!.]*"))

    with folder.running(out, overwrite=Path(out, RECIPE).exists()):
        workspace = Workspace(out, recipe, as_device(device) or torch.device("cpu"))
        result = _stored_result(out)
        if result is None or not _covers(result, wanted, whole=only is None and seeds is None):
            settings = {"version": __version__, **recipe, **asdict(scale)}
            result = _measure(workspace, sources, wanted, settings, result)
        folder.write(out, result)
    return result


def _parts(only: str | Sequence[str] | None, known: list[str]) -> list[str]:
    """Return the parts that were asked for, in the paper's order."""
    if only is None:
        return known
    asked = [part.strip() for part in only.split(",")] if isinstance(only, str) else list(only)
    if not asked or any(part not in known for part in asked):
        raise AdvgeomError(f"only is {only!r}. Choose from: {', '.join(known)}.")
    return [part for part in known if part in asked]


def _validate(paper: str, size: str, seeds: int | None, seed: int) -> None:
    if paper not in PAPERS:
        raise AdvgeomError(f"There is no paper {paper!r}. Choose from: {', '.join(PAPERS)}.")
    sizes = PAPERS[paper].experiments.SIZES
    if size not in sizes:
        raise AdvgeomError(f"There is no size {size!r}. Choose from: {', '.join(sizes)}.")
    require_count("seed", seed, 0)
    if seeds is not None:
        require_count("seeds", seeds)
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


def _covers(stored: Reproduction, wanted: Mapping[str, int], whole: bool) -> bool:
    """Tell whether a result has enough seeds of each wanted part. One without parts is a `whole` run."""
    if "parts" not in stored.settings:
        return whole
    return all(stored.settings["parts"].get(part, 0) >= seeds for part, seeds in wanted.items())


def _measure(
    workspace: Workspace,
    sources: Mapping[str, Source],
    wanted: Mapping[str, int],
    settings: dict[str, Any],
    stored: Reproduction | None,
) -> Reproduction:
    """Add the wanted parts and seeds to those that are stored, and test the claims on all of them."""
    experiments, claims = PAPERS[settings["paper"]]
    size, first = experiments.SIZES[settings["size"]], settings["seed"]
    if stored and (stored.settings["version"] != __version__ or "parts" not in stored.settings):
        raise AdvgeomError(
            f"{workspace.out} holds the results of another version, and one report cannot mix versions. "
            f"Delete its {folder.RESULTS} to measure anew on the same networks."
        )
    found = {}
    for part in experiments.DATA:
        runs = list(stored.measurements.get(part, [])) if stored else []
        for seed in range(first + len(runs), first + wanted.get(part, 0)):
            runs.append(experiments.measure(part, workspace, sources, size, seed))
        if runs:
            found[part] = runs
    cases, tables = _evidence(claims, found, first)
    parts = {part: len(runs) for part, runs in found.items()}
    return Reproduction(
        paper=settings["paper"],
        size=settings["size"],
        claims={name: claim for name, claim in claims.CLAIMS.items() if name in cases},
        cases=cases,
        tables=tables,
        measurements=found,
        seconds=(stored.seconds if stored else {}) | workspace.seconds,
        settings=(stored.settings if stored else {}) | settings | {"parts": parts},
    )


def _evidence(
    claims: ModuleType, found: Mapping[str, list[Any]], first_seed: int
) -> tuple[dict[str, Table], dict[str, Table]]:
    """Gather the cases of each claim and the rows of each table, over all parts and training seeds."""
    cases: dict[str, Table] = {}
    tables: dict[str, Table] = {}
    for part, runs in found.items():
        for seed, run in enumerate(runs, first_seed):
            for claim, tests in claims.cases(part, run).items():
                cases.setdefault(claim, []).extend({"seed": seed, **test._asdict()} for test in tests)
            for name, rows in claims.tables(part, run).items():
                tables.setdefault(name, []).extend({"seed": seed, **row} for row in rows)
    return cases, tables
