"""`advgeom compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import advgeom
from advgeom.cli import options, terminal


def compare(
    models: Annotated[
        list[str], Argument(metavar="MODEL MODEL...", help="As in audit. The first is the baseline.")
    ],
    data: options.Data,
    weights: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A factory's state dict. Repeat it for each model.")
    ] = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    samples: Annotated[int, Option(help="How many test inputs to compare on.")] = 500,
    effort: options.Effort = 1,
    confidence: Annotated[
        float, Option(help="The calibrated probability that sign descent must reach.")
    ] = 0.9,
    bounds: options.Bounds = "0,1",
    levels: options.Levels = None,
    references: options.References = None,
    k: options.Neighbours = None,
    output: options.Output = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = 0,
) -> None:
    """Say whether a change made a classifier more robust."""
    out = options.folder(out, "advgeom-compare", overwrite)
    result = advgeom.compare(
        models,
        data,
        weights=weights,
        out=out,
        overwrite=overwrite,
        samples=samples,
        effort=effort,
        confidence=confidence,
        bounds=options.bounds(bounds),
        levels=levels,
        references=references,
        k=k,
        output=options.index_or_name(output),
        batch_size=batch_size,
        seed=seed,
    )
    from advgeom.report.compare_page import MEASURES, verdicts
    from advgeom.report.words import percent, size

    for verdict in verdicts(result):
        terminal.say(f"{verdict.claim} {verdict.detail}")
    rows = [
        (
            name,
            "passed" if row["reliable"] else "UNRELIABLE",
            percent(row["accuracy"]),
            *(size(row["attacks"][key]["median_distance"]) for key in MEASURES),
        )
        for name, row in result.summary()["models"].items()
    ]
    terminal.table(("model", "check", "accuracy", *MEASURES.values()), rows, right=range(2, 8))
    terminal.say(f"Report: {out / 'report.html'}")
