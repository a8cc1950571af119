"""`advgeom audit`."""

from functools import partial
from typing import Annotated

from typer import BadParameter, Option

import advgeom
from advgeom.cli import options, pipeline
from advgeom.cli.audit_output import show
from advgeom.cli.evaluation import EvaluationOptions, with_evaluation_options

CURES = {
    "robust_accuracy": "Give --budget",
    "certified_accuracy": "Give --budget",
    "spatial_accuracy": "Give --spatial",
}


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
    time: Annotated[
        str | None,
        Option(
            metavar="DURATION",
            help="Fit the run into a time such as 90s, 10m or 2h, by choosing those of --samples, --effort, "
            "--references and --rubbish that are not given.",
        ),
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
    spatial: Annotated[
        str | None,
        Option(metavar="DEGREES,PIXELS", help="Also find the worst rotation and translation, such as 30,3."),
    ] = None,
    corruptions: Annotated[
        bool, Option("--corruptions", help="Also measure accuracy under noise, blur, contrast and JPEG.")
    ] = False,
    png: Annotated[
        bool, Option("--png", help="Attack on 256 levels, and write the examples as PNG files.")
    ] = False,
    rubbish: Annotated[
        int | None,
        Option(help="Examples from each kind of noise.  [default: 200, or fewer for a large model]"),
    ] = None,
    boundary: Annotated[bool, Option(help="Measure the curvature of the decision boundary.")] = True,
    twin: Annotated[
        str | None, Option(metavar="MODEL", help="A similar model, from which the check transfers examples.")
    ] = None,
    surrogate: Annotated[
        str | None,
        Option(metavar="MODEL", help="A differentiable model that gives the attacks their gradients (BPDA)."),
    ] = None,
    layers: options.Layers = None,
    maps: Annotated[bool, Option("--maps", help="Also map each layer with UMAP (the extra `maps`).")] = False,
    show_training: Annotated[
        bool,
        Option(
            "--show-training",
            help="Put the nearest training inputs themselves into the report, and not only their names.",
        ),
    ] = False,
    evaluation: EvaluationOptions,
    config: pipeline.Config = None,
    as_json: pipeline.Json = False,
    fail_under: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=LEAST",
            help="Exit with 3 if the check is unreliable, or if accuracy, robust_accuracy, "
            "certified_accuracy, spatial_accuracy or the median distance in an attack's norm is lower, as in "
            "l2=0.5. A bare number is robust_accuracy. Repeatable.",
        ),
    ] = None,
) -> None:
    """Attack a classifier, trace the examples, and write a report."""
    least = _thresholds(fail_under or [], attacks, budget, spatial)
    out = options.folder(out, "advgeom-audit", overwrite)
    job = partial(
        advgeom.audit,
        model,
        data,
        weights=weights,
        out=out,
        overwrite=overwrite,
        samples=samples,
        time=None if time is None else _seconds(time),
        attacks=attacks,
        budget=None if budget is None else _numbers(budget, "--budget"),
        norm=norm.norm,
        target=options.index_or_name(target),
        confidence=confidence,
        certify=certify,
        fail_under=least or None,
        spatial=None if spatial is None else _numbers(spatial, "--spatial"),
        corruptions=corruptions,
        maps=maps,
        show_training=show_training,
        png=png,
        rubbish=rubbish,
        boundary=boundary,
        twin=twin,
        surrogate=surrogate,
        layers=options.names(layers),
        **evaluation.keywords(),
    )
    pipeline.run(job, show, out, as_json, (lambda result: result.shortfalls()) if least else None)


def _numbers(text: str, option: str) -> list[float]:
    return [options.number(one, option) for one in text.split(",")]


def _seconds(text: str) -> float:
    from advgeom.workflows.audit.time_plan import as_seconds

    try:
        return as_seconds(text)
    except advgeom.AdvgeomError as error:
        raise BadParameter(str(error), param_hint="--time") from error


def _thresholds(
    entries: list[str], attacks: str, budget: str | None, spatial: str | None
) -> dict[str, float]:
    """Parse the values of --fail-under. They are checked before the run, which may be long."""
    from advgeom.workflows.audit.gates import share_names
    from advgeom.workflows.evaluation.methods import method_names

    shares = share_names(budget=budget is not None, spatial=spatial is not None or "spatial" in attacks)
    known = shares + method_names(attacks)
    least = {}
    for entry in ",".join(entries).split(",") if entries else ():
        name, _, limit = entry.strip().rpartition("=")
        name = name.strip().replace("-", "_") or "robust_accuracy"
        if name not in known:
            cure = CURES.get(name, "Leave it out")
            raise BadParameter(
                f"This audit does not measure {name}. {cure}, or choose from: {', '.join(known)}.",
                param_hint="--fail-under",
            )
        least[name] = options.number(limit, "--fail-under")
        if name in shares and not 0 <= least[name] <= 1:
            raise BadParameter(f"{name} is a share from 0 to 1, not {limit}.", param_hint="--fail-under")
    return least
