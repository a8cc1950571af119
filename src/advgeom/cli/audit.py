"""`advgeom audit`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

import advgeom
from advgeom.cli import options, pipeline, terminal

if TYPE_CHECKING:
    from advgeom.workflows import Audit


def audit(
    model: options.Model,
    data: options.Data,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    shape: options.Shape = None,
    classes: options.Classes = None,
    label: options.Label = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    samples: Annotated[
        int | None, Option(help="Test inputs to audit.  [default: 1000, or 100 for a large model]")
    ] = None,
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
    bounds: options.AutoBounds = "auto",
    levels: options.Levels = None,
    png: Annotated[
        bool, Option("--png", help="Attack on 256 levels, and write the examples as PNG files.")
    ] = False,
    rubbish: Annotated[
        int | None,
        Option(help="Examples from each kind of noise.  [default: 200, or fewer for a large model]"),
    ] = None,
    twin: Annotated[
        str | None, Option(metavar="MODEL", help="A similar model, from which the check transfers examples.")
    ] = None,
    layers: options.Layers = None,
    references: options.References = None,
    k: options.Neighbours = None,
    output: options.Output = None,
    batch_size: options.BatchSize = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    config: pipeline.Config = None,
    as_json: pipeline.Json = False,
    fail_under: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=LEAST",
            help="Exit with 3 if the check is unreliable, or if accuracy, robust_accuracy or an attack's "
            "median distance is lower, as in l2=0.5. A bare number is robust_accuracy. Repeatable.",
        ),
    ] = None,
) -> None:
    """Attack a classifier, trace the examples, and write a report."""
    least = _thresholds(fail_under or [], attacks, budget)
    out = options.folder(out, "advgeom-audit", overwrite)
    job = partial(
        advgeom.audit,
        model,
        data,
        weights=weights,
        **options.reading(mean, std, shape, label),
        classes=classes,
        out=out,
        overwrite=overwrite,
        samples=samples,
        attacks=attacks,
        effort=effort,
        budget=budget,
        norm=norm.norm,
        target=options.index_or_name(target),
        confidence=confidence,
        bounds=options.auto_bounds(bounds),
        levels=levels,
        png=png,
        rubbish=rubbish,
        twin=twin,
        layers=options.names(layers),
        references=references,
        k=k,
        output=options.index_or_name(output),
        batch_size=batch_size,
        device=device,
        seed=seed,
    )
    pipeline.run(job, show, out, as_json, (lambda result: result.shortfalls(**least)) if least else None)


def _thresholds(entries: list[str], attacks: str, budget: float | None) -> dict[str, float]:
    """Checked before the run, which may be long."""
    from advgeom.workflows.evaluation.methods import method_names

    shares, least = ["accuracy", *["robust_accuracy"] * (budget is not None)], {}
    known = shares + method_names(attacks)
    for entry in ",".join(entries).split(",") if entries else ():
        name, _, limit = entry.strip().rpartition("=")
        name = name.strip().replace("-", "_") or "robust_accuracy"
        if name not in known:
            cure = "Give --budget" if name == "robust_accuracy" else "Leave it out"
            raise BadParameter(
                f"This audit does not measure {name}. {cure}, or choose from: {', '.join(known)}.",
                param_hint="--fail-under",
            )
        least[name] = options.number(limit)
        if name in shares and not 0 <= least[name] <= 1:
            raise BadParameter(f"{name} is a share from 0 to 1, not {limit}.", param_hint="--fail-under")
    return least


def show(result: "Audit") -> None:
    """The verdict, what limits it, and one line per attack."""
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
    for note in result.notes:
        terminal.say(note, "yellow")
    rows = []
    for name, found in {**summary["attacks"], "confident": summary["confident"]}.items():
        if found:
            rows.append([title(name), percent(found["success_rate"]), size(found["median_distance"])])
            if path := found["trace"]:
                layers = dict(zip(result.traces[name].layers, result.traces[name].layer_titles, strict=True))
                rows[-1] += percent(path["crossed"]), layers.get(path["typical_layer"], "-")
    header = "attack", "success", "median distance", "leave their class", "typically at"
    terminal.table(header if result.traces else header[:3], rows, right=(1, 2, 3))
