"""`advgeom audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import advgeom
from advgeom.cli import options, terminal

if TYPE_CHECKING:
    from advgeom.workflows import Audit


def audit(
    model: options.Model,
    data: options.Data,
    weights: options.Weights = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    samples: Annotated[int, Option(help="How many test inputs to audit.")] = 1000,
    attacks: Annotated[
        str, Option(metavar="NAMES", help="minimal (or some of l0,l1,l2,linf), paper (pixel,ead,cw,pgd).")
    ] = "minimal",
    effort: options.Effort = 1,
    budget: Annotated[
        float | None, options.budget("Also measure robust accuracy within this budget.")
    ] = None,
    norm: options.Norm = options.Ball.linf,
    target: Annotated[
        str | None, Option(metavar="CLASS", help="A class index to reach, or 'random'.  [default: any]")
    ] = None,
    confidence: Annotated[
        float | None, Option(help="The calibrated probability to reach, such as 0.9.")
    ] = None,
    bounds: options.Bounds = "0,1",
    levels: options.Levels = None,
    rubbish: Annotated[int, Option(help="Rubbish examples from each kind of noise.")] = 200,
    twin: Annotated[
        str | None, Option(metavar="MODEL", help="A similar model, from which the check transfers examples.")
    ] = None,
    layers: Annotated[
        str | None, Option(metavar="NAMES", help="Layers to trace, with commas.  [default: all]")
    ] = None,
    references: options.References = None,
    k: options.Neighbours = None,
    output: options.Output = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = 0,
) -> None:
    """Attack a classifier, trace the examples, and write a report."""
    out = options.folder(out, "advgeom-audit", overwrite)
    result = advgeom.audit(
        model,
        data,
        weights=weights,
        out=out,
        overwrite=overwrite,
        samples=samples,
        attacks=attacks,
        effort=effort,
        budget=budget,
        norm=norm.norm,
        target=options.index_or_name(target),
        confidence=confidence,
        bounds=options.bounds(bounds),
        levels=levels,
        rubbish=rubbish,
        twin=twin,
        layers=None if layers is None else [name.strip() for name in layers.split(",")],
        references=references,
        k=k,
        output=options.index_or_name(output),
        batch_size=batch_size,
        seed=seed,
    )
    show(result, out)


def show(result: "Audit", out: Path) -> None:
    """The verdict, one line per attack, and where the report is."""
    from advgeom.report.words import percent, size, title

    summary = result.summary()
    terminal.say(
        f"{result.model} on {result.data}: {percent(result.accuracy)} of {summary['samples']:,} correct"
    )
    if within := summary["budget"]:
        accuracy = percent(within["robust_accuracy"])
        terminal.say(f"Robust accuracy within {title(within['norm'])} {size(within['size'])}: {accuracy}")
    if result.check.reliable:
        terminal.say("Check: passed. Nothing suggests that gradients mislead the attacks.", "green")
    else:
        terminal.say(f"Check: UNRELIABLE. {' '.join(result.check.reasons)}", "bold red")
    rows = []
    for name, found in {**summary["attacks"], "confident": summary["confident"]}.items():
        if found:
            path = found["trace"]
            crossing = (percent(path["crossed"]), path["typical_layer"] or "-") if path else ("-", "-")
            rows.append(
                (title(name), percent(found["success_rate"]), size(found["median_distance"]), *crossing)
            )
    header = "attack", "success", "median distance", "leave their class", "typically at"
    terminal.table(header, rows, right=(1, 2, 3))
    terminal.say(f"Report: {out / 'report.html'}")
