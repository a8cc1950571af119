"""`advgeom reproduce`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import advgeom
from advgeom.cli import options, pipeline, terminal

PAPER = "proximity (Pócoš, Bečková and Farkaš 2022) or selectivity (Paiton et al. 2020)."


def reproduce(
    paper: Annotated[str, Argument(help=PAPER)],
    size: Annotated[str, Option(help="smoke (under a minute, offline), standard or paper.")] = "standard",
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: advgeom-PAPER-SIZE]")] = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    as_json: pipeline.Json = False,
    config: pipeline.Config = None,
) -> None:
    """Run a paper's experiments and test its claims. The same command goes on where it stopped."""
    folder = out or Path(f"advgeom-{paper}-{size}")
    pipeline.run(
        lambda: advgeom.reproduce(paper, size=size, out=folder, device=device, seed=seed),
        _show,
        folder,
        as_json,
    )


def _show(result: Any) -> None:
    terminal.table(["claim", "verdict"], [[text, result.verdict(key)] for key, text in result.claims.items()])
    if result.size == "smoke":
        terminal.say("This size runs on substitute data: its verdicts say nothing about the paper.", "yellow")
