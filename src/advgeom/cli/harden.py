"""`advgeom harden`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import advgeom
from advgeom.cli import compare, options, pipeline, terminal
from advgeom.cli.evaluation import EvaluationOptions, with_evaluation_options


class Method(StrEnum):
    """The losses that a model can be hardened with."""

    pgd = "pgd"
    trades = "trades"


@with_evaluation_options
def harden(
    model: options.Model,
    source: Annotated[str | None, Argument(metavar="[DATA]", help="The data, as for --data.")] = None,
    *,
    data: Annotated[str | None, Option("--data", metavar="DATA", help="As in audit.")] = None,
    budget: Annotated[
        float, Option(parser=options.number, metavar="SIZE", help="The distance to resist, such as 8/255.")
    ],
    norm: options.Norm = options.Ball.linf,
    method: Annotated[Method, Option(help="PGD training or TRADES.")] = Method.pgd,
    epochs: Annotated[
        int | None, Option(help="Passes over the training set.  [default: 5, or more for a small one]")
    ] = None,
    steps: Annotated[
        int | None, Option(help="Attack steps per batch.  [default: 2 in linf, 3 in l2, 10 in l1]")
    ] = None,
    step_size: Annotated[
        float | None, Option(help="The peak learning rate.  [default: by the model's size]")
    ] = None,
    beta: Annotated[float | None, Option(help="The weight of robustness in TRADES.  [default: 6]")] = None,
    held_out: Annotated[
        int | None, Option(help="Training inputs that choose the checkpoint.  [default: a tenth, up to 500]")
    ] = None,
    weights: options.Weights = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    samples: Annotated[
        int | None, Option(help="Test inputs to compare on; 0 skips that.  [default: as in compare]")
    ] = None,
    evaluation: EvaluationOptions,
    config: pipeline.Config = None,
    as_json: pipeline.Json = False,
) -> None:
    """Fine-tune a classifier against attacks, and compare it with the original."""
    if (source is None) == (data is None):
        raise typer.BadParameter("Name the data once: after the model, or with --data.")

    keywords = evaluation.keywords()
    if keywords.pop("multi_label") | (keywords.pop("threshold") is not None):
        raise advgeom.AdvgeomError("harden cannot train a multi-label model. Leave out its options.")
    out = options.folder(out, "advgeom-harden", overwrite)
    with advgeom.workers() as leads, pipeline.only_json_on_stdout(as_json):
        advgeom.harden(
            model,
            data or str(source),
            budget=budget,
            norm=norm.norm,
            method=method.value,
            epochs=epochs,
            steps=steps,
            step_size=step_size,
            beta=beta,
            held_out=held_out,
            weights=weights,
            out=out,
            overwrite=overwrite,
            samples=samples,
            **keywords,
        )
    if leads:
        _report(out, compared=samples != 0, as_json=as_json)


def _report(out: Path, *, compared: bool, as_json: bool) -> None:
    """Print what the run has written: as JSON, or as the comparison and the names of the files."""
    from advgeom.runtime.folder import REPORT, RESULTS, SUMMARY
    from advgeom.workflows.harden.run import RECORD, WEIGHTS

    if as_json:
        summary = json.loads((out / SUMMARY).read_bytes()) if compared else {}
        print(json.dumps(summary | {"training": json.loads((out / RECORD).read_bytes())}, indent=2))
        return
    if compared:
        compare.show(advgeom.load(out / RESULTS))
        terminal.say(f"Report: {out / REPORT}")
    terminal.say(f"Weights: {out / WEIGHTS}")
