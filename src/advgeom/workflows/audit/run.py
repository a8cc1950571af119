"""`audit`: take the options, load the model and the data, run the stages, and write the files."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from advgeom.attacks import Standard
from advgeom.core.errors import AdvgeomError
from advgeom.core.storage import PathLike
from advgeom.data import Source
from advgeom.data.limits import Rules, Units
from advgeom.loading.data_matching import AutoBounds, Names
from advgeom.loading.models import Statistic
from advgeom.models.borrowing import Model
from advgeom.models.devices import Device
from advgeom.models.outputs import Selector
from advgeom.runtime import folder
from advgeom.runtime.stages import Stages
from advgeom.runtime.workers import by_leader, from_leader
from advgeom.threat.model import ChannelAxis
from advgeom.workflows.audit.call import Call
from advgeom.workflows.audit.options import AuditModels, AuditOptions, SpatialLimits, as_spatial
from advgeom.workflows.audit.partial import remove_partial_page
from advgeom.workflows.audit.planning import settle_plan
from advgeom.workflows.audit.png import LEVELS, write_pngs
from advgeom.workflows.audit.result import Audit
from advgeom.workflows.audit.stages import run_stages
from advgeom.workflows.audit.table_files import remove_earlier_files, require_free_names
from advgeom.workflows.audit.time_plan import Given, Time, TimePlan, as_seconds
from advgeom.workflows.evaluation.methods import Choice, split_spatial
from advgeom.workflows.evaluation.options import DataOptions, ModelOptions, RunOptions
from advgeom.workflows.evaluation.setup import Subjects

USUAL_SAMPLES = 1000  # give a share to about three points


@folder.resumes
def audit(
    model: Model | PathLike,
    data: Source,
    *,
    weights: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    name: str | None = None,
    mean: Statistic = None,
    std: Statistic = None,
    shape: Sequence[int] | None = None,
    classes: Names = None,
    label: str | None = None,
    samples: int | None = None,
    attacks: Choice = "minimal",
    effort: float | None = None,
    time: Time | None = None,
    budget: float | Sequence[float] | None = None,
    norm: float = math.inf,
    target: int | str | None = None,
    confidence: float | None = None,
    bounds: AutoBounds = "auto",
    levels: int | None = None,
    channel_axis: ChannelAxis = "auto",
    units: Units | None = None,
    constraints: Rules = None,
    mask: PathLike | None = None,
    certify: float | None = None,
    fail_under: Mapping[str, float] | None = None,
    spatial: SpatialLimits = None,
    corruptions: bool = False,
    png: bool = False,
    rubbish: int | None = None,
    boundary: bool = True,
    twin: Model | PathLike | None = None,
    surrogate: Model | PathLike | None = None,
    eot_samples: int | None = None,
    dropout: bool = False,
    reject: Any = None,
    multi_label: bool = False,
    threshold: Any = None,
    layers: str | Sequence[str] | None = None,
    references: int | None = None,
    k: int | None = None,
    maps: bool = False,
    show_training: bool = False,
    device: Device = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Audit:
    """Measure how easily a model is fooled, whether that can be trusted, and at which layer it happens.

    Parameters
    ----------
    model
        A module, a function, an estimator, a `Classifier`, or a name that `load_model` takes, such as an ONNX
        file. One without gradients is attacked with `DecisionBased`, in L2 and Linf.
    data
        Anything that `data.load` takes.
    weights, mean, std
        As in `load_model`. `mean` and `std` apply to `twin` and `surrogate` too.
    out
        The folder for report.html, summary.json, samples.csv and results.safetensors, and for a table also
        examples.csv and features.csv. A long run keeps its results so far in partial.html, and one that
        was stopped resumes there. With None, nothing is written.
    overwrite
        Replace a finished run in `out`.
    name
        What the report calls the model.
    shape, label
        As in `data.load`.
    classes
        A name for each of the model's outputs, by which class folders and labels are numbered.
    samples
        How many test inputs to audit: 1,000, or 100 for a large model. Others calibrate the confidence.
    attacks
        Methods or names: "minimal" (l0, l1, l2, linf) or "paper" (pixel, ead, cw, pgd). A norm that has no
        minimal attack among them gets one as well, under `Audit.evidence`.
    effort
        Scales the steps or queries of the minimal attacks. The default is 1.
    time
        How long the audit should take: text such as "90s", "10m" or "1h30m", seconds, or a `timedelta`. Those
        of `samples`, `effort`, `references` and `rubbish` that are None are chosen to fit, and `Audit.plan`
        records them. The same call into the same `out` follows the same plan.
    budget, norm
        Also measure robust accuracy within this budget with `attacks.Standard`, which is untargeted. With
        several budgets, the headline and the gate use the largest. On a table it needs `units`.
    target
        The class that the attacks must reach, or "random". None accepts any wrong class.
    confidence, levels, channel_axis
        As in `attack`.
    bounds
        As in `attack`, with any rows being those of the test set. "auto" is a table's observed range. For
        arrays it is (0, 1), or none for features that leave that range and are no images.
    units
        For a table, "std" measures distances in each column's standard deviation, and "raw" in its own unit.
        None means "std", but then no budget and no threshold on a distance is accepted.
    constraints
        `Constraints`, whose mask may have a row for each test input, or for a table `ColumnRules`. Either
        goes on top of a table's default rules.
    mask
        A .npy file that is 1, or an image that is white, where inputs may change.
    certify
        The `effort` of `advgeom.certify` for each audited input, or 0 for no proofs. By default a small
        model that the verifier can read gets proofs that take about a fifth of the audit's time.
    fail_under
        Thresholds for `Audit.shortfalls`, such as {"l2": 0.5}. They are checked before the run.
    spatial
        Also find each image's worst rotation and translation: (degrees, pixels), True for (30, 3), or an
        `attacks.Spatial`.
    corruptions
        Also measure accuracy under noise, blur, contrast and JPEG, by severity.
    png
        Attack on 256 levels, and write the examples to `out` as PNG files.
    rubbish
        How many examples to grow from each of two kinds of noise: 200, or fewer for a large model.
    boundary
        Measure the decision boundary's curvature at a few examples. False skips that stage.
    twin
        A similar model with sound gradients, from which examples are transferred. It is loaded like `model`.
    surrogate
        A differentiable model from which the attacks take their gradients (BPDA). It is loaded like `model`.
    eot_samples, dropout, reject, multi_label, threshold, output
        As in `Classifier`. They replace the options of a `model` that is one.
    layers, k
        As in `trace`. The defaults are a deep model's blocks, and 100 neighbours or fewer for small classes.
    references
        How many training inputs the trace searches: all, or fewer for a large model. 0 skips the trace.
    maps
        Also lay each traced layer out in a plane with UMAP, which needs the extra `maps`.
    show_training
        Put the values of the examples' nearest training inputs into the result and the report. Otherwise
        they hold only their names and classes, unless the data set is a published one.
    device
        Where a copy of the model runs: "cpu", "cuda", "cuda:N" or "mps". "auto" takes a CUDA GPU that works.
    batch_size
        Inputs per pass. By default it follows from the model's size.
    seed
        Decides every random choice.

    Returns
    -------
    Audit
        Everything that the report shows, with every example.

    Raises
    ------
    AdvgeomError
        If an option is invalid, the model does not fit the data, its answer for an input depends on the rest
        of the batch, it gets no audited input right, a budget or threshold on a table lacks `units`, `time`
        is too short, or `out` holds a finished run.

    Examples
    --------
    >>> import torch
    >>> x, y = torch.tensor([[0.8, 0.2], [0.2, 0.8]]), torch.tensor([0, 1])
    >>> result = audit(lambda v: v, (x, y, x, y), attacks="linf", rubbish=0, references=0)
    >>> round(result[0]["linf_distance"], 2)
    0.3
    """
    call = Call.of(audit, locals())
    if png and out is None:
        raise AdvgeomError("png needs a folder for the files. Pass out as well.")
    model_options = ModelOptions(
        mean, std, output, eot_samples, dropout, device, batch_size, reject, multi_label, threshold
    )
    data_options = DataOptions(shape, classes, label, bounds, levels, channel_axis, units, constraints, mask)
    seconds, given = None if time is None else as_seconds(time), Given(samples, effort, references, rubbish)
    run_options = RunOptions(samples, 1.0 if effort is None else effort, references, k, seed)
    standard = None if budget is None else Standard(budget, norm=norm, effort=run_options.effort)
    attacks, listed_spatial = split_spatial(attacks)
    options = AuditOptions(
        attacks=attacks,
        target=target,
        confidence=confidence,
        standard=standard,
        rubbish=rubbish,
        boundary=boundary,
        layers=layers,
        png=png,
        certify=certify,
        spatial=as_spatial(spatial) or listed_spatial,
        corruptions=corruptions,
        maps=maps,
        show_training=show_training,
        fail_under=fail_under or {},
    )

    stage, plan = Stages(), None
    with stage("Loading"):
        models = AuditModels.load(model, weights, surrogate, twin, model_options)
        subjects = Subjects.load([models.audited.model], data, model_options, data_options, seed)
    if seconds is not None:
        with stage("Planning"):
            plan = from_leader(
                partial(settle_plan, seconds, models, subjects, run_options, options, given, stage, out)
            )
        run_options, options = plan.sizes.applied_to(run_options), replace(options, rubbish=plan.rubbish)
    with ExitStack() as stack:
        with stage("Loading"):
            setup = subjects.setup(stack.enter_context(subjects.opened()), run_options, USUAL_SAMPLES)
            if out is not None and setup.schema is not None:
                require_free_names(out)
        expected = None if plan is None else plan.expected
        result = run_stages(name or models.audited.name, models, setup, options, stage, out, expected)
    result = replace(result, call=call.changed(levels=LEVELS) if png else call)
    if plan is not None:
        result = _with_plan(result, plan, given)
    if out is not None:
        _write(out, result, png)
    return result


def _with_plan(result: Audit, plan: TimePlan, given: Given) -> Audit:
    """Record a plan. The report's commands get its sizes, so that they run the same on any machine."""
    call = result.call and result.call.changed(**plan.sizes._asdict())
    return replace(result, plan=plan, call=call, notes=[*plan.notes(given), *result.notes])


def _write(out: PathLike, result: Audit, png: bool) -> None:
    by_leader(lambda: write_pngs(out, result.examples if png else {}, result))
    by_leader(lambda: remove_earlier_files(out))
    folder.write(out, result)
    by_leader(lambda: remove_partial_page(out))
