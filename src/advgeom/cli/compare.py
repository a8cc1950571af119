"""`advgeom compare`."""

import re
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
        list[str],
        Argument(
            metavar="MODEL MODEL...",
            help="As in audit, or the folders of saved audits. The first is the baseline.",
        ),
    ],
    *,
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="As in audit. Saved audits need none.")
    ] = None,
    budget: Annotated[
        list[str] | None,
        Option(
            metavar="SIZES",
            help="Also tabulate robust accuracy within a budget such as 0.3, or several in any norms: "
            "linf=4/255,8/255,l2=0.5. Repeatable.",
        ),
    ] = None,
    norm: options.Norm = options.Ball.linf,
    certify: Annotated[
        float | None, Option(metavar="EFFORT", help="Work on proofs within the budgets, as in audit.")
    ] = None,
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
        budget=_budgets(budget, norm.value) if budget else None,
        certify=certify,
        weights=weights,
        out=out,
        overwrite=overwrite,
        samples=samples,
        confidence=confidence,
        **evaluation.keywords(),
    )
    pipeline.run(job, show, out, as_json, (lambda result: result.shortfalls()) if fail_if_worse else None)


def _budgets(texts: list[str], default_norm: str) -> dict[str, list[float]]:
    """Parse the values of --budget. In each, a norm's name holds for the sizes that follow it."""
    budgets: dict[str, list[float]] = {}
    for text in texts:
        norm = default_norm
        for entry in re.split("[,:]", text):  # A list in a config file's table arrives with colons.
            name, named, size = entry.rpartition("=")
            norm = name.strip() if named else norm
            budgets.setdefault(norm, []).append(options.number(size, "--budget"))
    return budgets


def show(result: "Comparison") -> None:
    """Print each verdict, the notes, one line per model, and one per model and budget."""
    from advgeom.report.words import percent, size
    from advgeom.workflows.compare.findings import findings
    from advgeom.workflows.compare.page import measures
    from advgeom.workflows.evaluation.verdict import Verdict

    for finding in findings(result).values():
        terminal.say(f"{finding.claim} {finding.detail}")
    for name, check in result.checks.items():
        for reason in Verdict.of(check).shortfalls(f"The check of {name}"):
            terminal.say(reason, "bold red")
    summary = result.summary()
    for sentence in result.rules.sentences:
        terminal.say(sentence)
    for note in summary["notes"]:
        terminal.say(note, "yellow")
    titles = measures(result)
    rows = [
        (
            name,
            Verdict.of(result.checks[name]).label,
            percent(row["test_accuracy"]),
            *(size(row["attacks"][key]["median_distance"]) for key in titles),
        )
        for name, row in summary["models"].items()
    ]
    terminal.table(("model", "check", "accuracy", *titles.values()), rows, right=range(2, 8))
    terminal.say("Distances are medians over the inputs that all models get right.")
    if result.robustness:
        _show_budgets(result)


def _show_budgets(result: "Comparison") -> None:
    from advgeom.report.words import percent
    from advgeom.workflows.compare import table

    rows = [
        (
            one.title,
            name,
            percent(one.clean.value),
            percent(one.robust.value) + table.marks(result, name),
            percent(one.certified.value) if one.certified else "n/a",
        )
        for outcomes in table.by_budget(result)
        for name, one in outcomes.items()
    ]
    terminal.table(("budget", "model", "clean", "robust", "certified"), rows, right=range(2, 5))
    for note in table.footnotes(result):
        if note not in result.caveats:
            terminal.say(note, "yellow")
