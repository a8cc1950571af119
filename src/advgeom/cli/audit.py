"""`advgeom audit`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

import advgeom
from advgeom.cli import options, pipeline, terminal
from advgeom.cli.evaluation import EvaluationOptions, with_evaluation_options

if TYPE_CHECKING:
    from advgeom.workflows import Audit

GATED_EFFORT = 0.02  # of the proofs if a gate needs them, so that any model that can be read gets some


@with_evaluation_options
def audit(
    model: options.Model,
    *,
    data: options.Data,
    weights: options.Weights = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    samples: Annotated[
        int | None, Option(help="Test inputs to audit.  [default: 1000, or 100 for a large model]")
    ] = None,
    attacks: Annotated[
        str, Option(metavar="NAMES", help="minimal (or some of l0,l1,l2,linf), paper (pixel,ead,cw,pgd).")
    ] = "minimal",
    budget: Annotated[
        str | None,
        Option(
            metavar="SIZES",
            help="Also measure robust accuracy within a budget such as 0.3, or several: 4/255,8/255.",
        ),
    ] = None,
    norm: options.Norm = options.Ball.linf,
    target: Annotated[
        str | None, Option(metavar="CLASS", help="A class index to reach, or 'random'.  [default: any]")
    ] = None,
    confidence: Annotated[
        float | None, Option(help="The calibrated probability to reach, such as 0.9.")
    ] = None,
    certify: Annotated[
        float | None,
        Option(
            metavar="EFFORT",
            help="Work on proofs: 0 for none, 1 for up to seconds per input.  "
            "[default: a fifth of the audit's time, for a small model]",
        ),
    ] = None,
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
    surrogate: Annotated[
        str | None,
        Option(metavar="MODEL", help="A differentiable model that gives the attacks their gradients (BPDA)."),
    ] = None,
    layers: options.Layers = None,
    evaluation: EvaluationOptions,
    config: pipeline.Config = None,
    as_json: pipeline.Json = False,
    fail_under: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=LEAST",
            help="Exit with 3 if the check is unreliable, or if accuracy, robust_accuracy, "
            "certified_accuracy or the median distance in an attack's norm is lower, as in l2=0.5. "
            "A bare number is robust_accuracy. Repeatable.",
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
        out=out,
        overwrite=overwrite,
        samples=samples,
        attacks=attacks,
        budget=None if budget is None else _budgets(budget),
        norm=norm.norm,
        target=options.index_or_name(target),
        confidence=confidence,
        certify=GATED_EFFORT if certify is None and "certified_accuracy" in least else certify,
        png=png,
        rubbish=rubbish,
        twin=twin,
        surrogate=surrogate,
        layers=options.names(layers),
        **evaluation.keywords(),
    )
    pipeline.run(job, show, out, as_json, (lambda result: result.shortfalls(**least)) if least else None)


def _budgets(text: str) -> list[float]:
    try:
        return [options.number(one) for one in text.split(",")]
    except BadParameter as error:
        raise BadParameter(error.message, param_hint="--budget") from error


def _thresholds(entries: list[str], attacks: str, budget: str | None) -> dict[str, float]:
    """Parse the values of --fail-under. They are checked before the run, which may be long."""
    from advgeom.workflows.evaluation.methods import method_names

    shares = ["accuracy"] if budget is None else ["accuracy", "robust_accuracy", "certified_accuracy"]
    known = shares + method_names(attacks)
    least = {}
    for entry in ",".join(entries).split(",") if entries else ():
        name, _, limit = entry.strip().rpartition("=")
        name = name.strip().replace("-", "_") or "robust_accuracy"
        if name not in known:
            cure = "Give --budget" if name in ("robust_accuracy", "certified_accuracy") else "Leave it out"
            raise BadParameter(
                f"This audit does not measure {name}. {cure}, or choose from: {', '.join(known)}.",
                param_hint="--fail-under",
            )
        least[name] = options.number(limit)
        if name in shares and not 0 <= least[name] <= 1:
            raise BadParameter(f"{name} is a share from 0 to 1, not {limit}.", param_hint="--fail-under")
    return least


def show(result: "Audit") -> None:
    """Print the accuracy, the verdict, the notes, and one line per attack."""
    from advgeom.report.words import percent, size, title
    from advgeom.workflows.audit.findings import (
        accuracy_sentence,
        quoted,
        single_pass_sentence,
        smaller_budgets_sentence,
    )
    from advgeom.workflows.evaluation.verdict import Verdict

    terminal.say(f"{result.model} on {result.data}. {accuracy_sentence(result)}")
    summary = result.summary()
    budget = summary["budget"]
    if budget:
        within = quoted(result, budget["norm"], budget["size"])
        terminal.say(
            f"Robust accuracy within {title(budget['norm'])} {within}: "
            f"{percent(budget['robust_accuracy'])} of {len(result):,} audited inputs. "
            f"{smaller_budgets_sentence(result)} {single_pass_sentence(result)}"
        )
    if proofs := summary["certified"]:
        certified = f" Certified accuracy: {percent(budget['certified_accuracy'])}." if budget else ""
        terminal.say(
            f"Median proven {title(proofs['norm'])} radius: {size(proofs['median_radius'])}.{certified}"
        )
    verdict = Verdict.of(result.check)
    line = " ".join([f"Check: {verdict.label}.", verdict.meaning, *verdict.reasons])
    terminal.say(line, None if verdict.trusted else "bold red")
    for note in result.notes:
        terminal.say(note, "yellow")
    _show_attacks(result, summary)


def _show_attacks(result: "Audit", summary: dict[str, Any]) -> None:
    from advgeom.report.words import percent, size, title

    entries = summary["attacks"] | summary["evidence"]
    if summary["confident"]:
        entries["confident"] = summary["confident"]
    rows = []
    for name, entry in entries.items():
        method = f" ({entry['method']})" if f"minimal_{name}" in entries else ""
        row = [title(name) + method, percent(entry["success_rate"]), size(entry["median_distance"])]
        if entry["trace"]:
            titles = dict(zip(result.traces[name].layers, result.traces[name].layer_titles, strict=True))
            row += [percent(entry["trace"]["crossed"]), titles.get(entry["trace"]["typical_layer"], "-")]
        rows.append(row)
    header = "attack", "success", "median distance", "leave their class", "typically at"
    terminal.table(header if result.traces else header[:3], rows, right=(1, 2, 3))
