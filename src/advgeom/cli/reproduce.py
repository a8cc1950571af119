"""`advgeom reproduce`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import advgeom
from advgeom.cli import options, pipeline, terminal

PAPER = "proximity (Pócoš, Bečková and Farkaš 2022) or selectivity (Paiton et al. 2020)."
ONLY = (
    "Run only these parts, with commas between them. proximity: fc, conv, vgg. selectivity: neurons, mnist, "
    "cifar10, curves, minimal, adversarial, labels, corruptions, meaningful, curvature, convolutional."
)
SEEDS = "Training seeds for each part. A claim needs three to be settled.  [default: by size]"


def reproduce(
    paper: Annotated[str, Argument(help=PAPER)],
    size: Annotated[str, Option(help="smoke (under a minute, offline), standard or paper.")] = "standard",
    only: Annotated[str | None, Option(metavar="PARTS", help=ONLY)] = None,
    seeds: Annotated[int | None, Option(help=SEEDS)] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: advgeom-PAPER-SIZE]")] = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    as_json: pipeline.Json = False,
    config: pipeline.Config = None,
) -> None:
    """Run a paper's experiments and test its claims. The same command goes on where it stopped."""
    folder = out or Path(f"advgeom-{paper}-{size}")
    pipeline.run(
        lambda: advgeom.reproduce(
            paper, size=size, only=only, seeds=seeds, out=folder, device=device, seed=seed
        ),
        _show,
        folder,
        as_json,
    )


def _show(result: Any) -> None:
    terminal.table(
        ["claim", "verdict"], [[text, result.conclusion(key)] for key, text in result.claims.items()]
    )
    if result.size == "smoke":
        terminal.say("This size runs on substitute data: its verdicts say nothing about the paper.", "yellow")
