"""`advgeom compare`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import advgeom
from advgeom.cli import options, pipeline, terminal
from advgeom.cli.evaluation import EvaluationOptions, with_evaluation_options

if TYPE_CHECKING:
    from advgeom.workflows import Comparison


@with_evaluation_options
def compare(
    models: Annotated[
        list[str], Argument(metavar="MODEL MODEL...", help="As in audit. The first is the baseline.")
    ],
    *,
    data: options.Data,
    weights: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A factory's state dict. Repeat it for each model.")
    ] = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    samples: Annotated[
        int | None, Option(help="Test inputs to compare on.  [default: 500, or 100 for large models]")
    ] = None,
    confidence: Annotated[
        float, Option(help="The calibrated probability that sign descent must reach.")
    ] = 0.9,
    evaluation: EvaluationOptions,
    config: pipeline.Config = None,
    as_json: pipeline.Json = False,
    fail_if_worse: Annotated[
        bool,
        Option(
            "--fail-if-worse",
            help="Exit with 3 if a model is less accurate or easier to fool than the first, or a check "
            "is unreliable.",
        ),
    ] = False,
) -> None:
    """Say whether a change made a classifier more robust."""
    out = options.folder(out, "advgeom-compare", overwrite)
    job = partial(
        advgeom.compare,
        models,
        data,
        weights=weights,
        out=out,
        overwrite=overwrite,
        samples=samples,
        confidence=confidence,
        **evaluation.keywords(),
    )
    pipeline.run(job, _show, out, as_json, (lambda result: result.shortfalls()) if fail_if_worse else None)


def _show(result: "Comparison") -> None:
    """Print each verdict, the notes, and one line per model."""
    from advgeom.report.words import percent, size
    from advgeom.workflows.compare.findings import findings
    from advgeom.workflows.compare.page import MEASURES
    from advgeom.workflows.evaluation.verdict import Verdict

    for finding in findings(result).values():
        terminal.say(f"{finding.claim} {finding.detail}")
    for note in result.notes:
        terminal.say(note, "yellow")
    rows = [
        (
            name,
            Verdict.of(result.checks[name]).label,
            percent(row["test_accuracy"]),
            *(size(row["attacks"][key]["median_distance"]) for key in MEASURES),
        )
        for name, row in result.summary()["models"].items()
    ]
    terminal.table(("model", "check", "accuracy", *MEASURES.values()), rows, right=range(2, 8))
