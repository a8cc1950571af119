"""The main job: attack a classifier, test the attacks, trace their examples, and report."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from advgeom import attacks as ag
from advgeom.attacks.result import Status
from advgeom.core.errors import AdvgeomError, AdvgeomWarning
from advgeom.core.rows import excerpt, subset
from advgeom.core.storage import PathLike
from advgeom.core.validation import near_chance, require_count, require_given_counts
from advgeom.data import Source
from advgeom.loading.data_matching import AutoBounds, Names, match_data, match_twin, settle_bounds
from advgeom.loading.models import Statistic, load_model, model_name
from advgeom.models.borrowing import Model
from advgeom.models.classifier import as_classifier, open_classifier
from advgeom.models.devices import Device, as_device, placed
from advgeom.models.outputs import Selector, decide
from advgeom.response import boundary_curvature
from advgeom.runtime import folder
from advgeom.runtime.stages import Stages, overlapped
from advgeom.runtime.workers import by_leader
from advgeom.workflows.audit.png import png_levels, write_pngs
from advgeom.workflows.audit.result import Audit
from advgeom.workflows.evaluation.methods import Choice, choose_methods, share_examples
from advgeom.workflows.evaluation.plan import (
    LARGE_SAMPLES,
    RUBBISH,
    STANDARD,
    Plan,
    announce,
    draw_rows,
    is_large,
)
from advgeom.workflows.evaluation.tracing import Tracing

CONFIDENT = 0.95
WITHIN_BUDGET, DEEPER = "Attacking within the budget", "Attacking: confident"
SPARED = "Attacking the target class within the budget"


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
    effort: float = 1,
    budget: float | None = None,
    norm: float = math.inf,
    target: int | str | None = None,
    confidence: float | None = None,
    bounds: AutoBounds = "auto",
    levels: int | None = None,
    png: bool = False,
    rubbish: int | None = None,
    twin: Model | PathLike | None = None,
    layers: str | Sequence[str] | None = None,
    references: int | None = None,
    k: int | None = None,
    device: Device = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Audit:
    """How easily `model` is fooled on `data`, whether that can be trusted, and at which layer it happens.

    model, weights, mean, std: a module or function, or what `load_model` takes.
    data, shape, label: what `data.load` takes.
    classes: a name for each of the model's outputs, by which class folders and labels are numbered.
    out: the folder for report.html, summary.json, samples.csv and results.safetensors. None writes nothing.
    With a folder, a stopped run resumes, and the work of earlier runs is reused.
    samples: how many test inputs to draw: 1,000, or 100 for a large model. The others calibrate confidence.
    attacks: methods, or names: "minimal" (l0, l1, l2, linf, at `effort`) or "paper" (pixel, ead, cw, pgd).
    budget, norm: also measure robust accuracy within this budget with `attacks.Standard`, untargeted.
    target, confidence, levels, output: as in `attack`; `target` is one class or "random".
    bounds: as in `attack`. "auto" is (0, 1), or none for features that leave that range and are no images.
    png: attack on 256 levels, and write the examples to `out` as PNG files.
    rubbish: how many examples to grow from each of the two kinds of noise: 200, or fewer for a large model.
    twin: a similar model with honest gradients, from which `check` transfers examples.
    layers, k: as in `trace`, but by default a deep model's blocks, and a smaller k for small classes.
    references: how many training inputs the trace searches: all, or fewer for a large model. 0 skips it.
    device: where a copy of the model runs. "auto" is a CUDA GPU if there is one.
    """
    require_given_counts(1, samples=samples)
    require_given_counts(0, rubbish=rubbish, references=references, seed=seed)
    if png and out is None:
        raise AdvgeomError("png needs a folder for the files. Pass out as well.")
    standard = None if budget is None else ag.Standard(budget, norm=norm)
    as_device(device)
    notes: list[str] = []
    stage = Stages()
    running: dict[str, Any] = {"batch_size": batch_size, "seed": seed, "output": output}

    with stage("Loading"):
        name, model = name or model_name(model), load_model(model, weights=weights, mean=mean, std=std)
        twin = None if twin is None else load_model(twin)
        matched = match_data(
            [as_classifier(model, output)],
            data,
            shape=shape,
            label=label,
            classes=classes,
            batch_size=batch_size,
            seed=seed,
        )
        data, model = matched.data, matched.models[0]
        model = placed(model, device, data.x_test[:2])
        twin = None if twin is None else placed(match_twin(twin, data), device, data.x_test[:2])
        bounds, bounds_note = settle_bounds(bounds, data)
        notes += filter(None, [*data.notes, bounds_note])
        levels = png_levels(data.shape, bounds, levels) if png else levels
        methods = choose_methods(attacks, excerpt(data.x_test), effort)
        with open_classifier(model, data.x_test[:4], **running) as net:
            large = is_large(net)
            indices, held_out = draw_rows(
                len(data.y_test), samples or (LARGE_SAMPLES if large else 1000), notes, large
            )
            inputs, labels = data.x_test[indices], data.y_test[indices]
            predicted = decide(logits := net.logits(inputs).to(labels.device))
            tracing = None if references == 0 else Tracing(net, data, layers, references, k, notes)
    attacked = _attackable(labels, predicted, target, net.classes, notes)
    x, y, plan = inputs[attacked], labels[attacked], Plan.of(large, int(attacked.sum()), effort)
    rubbish = plan.rubbish if rubbish is None else rubbish
    passes = plan.passes(len(x), len(methods) + bool(tracing), effort) + len(held_out) / 2
    passes += 2 * RUBBISH * rubbish + STANDARD * len(x) * bool(standard)
    announce(model, x, passes, len(tracing.x) if tracing else 0, **running)

    with stage("Calibrating"):
        calibration = ag.calibrate(model, subset(data.x_test, held_out), data.y_test[held_out], **running)
    calibrated = {"temperature": calibration.temperature, "bounds": bounds, "levels": levels, **running}

    attack = partial(ag.attack, model, x, y, **calibrated)
    goal = {"target": target, "confidence": confidence}
    starts: tuple[Any, ...] = ("uniform", "pixels") if rubbish else ()
    first, *others = ((f"Attacking: {key}", partial(attack, one, **goal)) for key, one in methods.items())
    checking = partial(ag.check, model, x, y, twin=twin, bounds=bounds, **plan.checking, **running)
    # The first attack refuses a bad goal at once. The check is often the longest chunk, so it comes next.
    jobs: dict[str, Any] = dict([first, ("Checking", checking), *others])
    if standard is not None:
        jobs[WITHIN_BUDGET] = partial(attack, standard)
        if (spared := (predicted == labels) & ~attacked).any():
            jobs[SPARED] = partial(ag.attack, model, inputs[spared], labels[spared], standard, **calibrated)
    if tracing is not None and confidence is None:
        # Minimal examples stop on the boundary, where most have not crossed yet.
        aim = tracing.rivals(logits[attacked], y) if target is None else target
        jobs[DEEPER] = partial(
            attack, ag.Minimal(norm=2, effort=effort / 2), target=aim, confidence=CONFIDENT
        )
    for start in starts:
        jobs[f"Growing rubbish: {start}"] = partial(
            ag.rubbish, model, data.x_train, n=rubbish, start=start, **calibrated
        )
    done = stage.together(jobs)
    check, found = done["Checking"], {key: done[f"Attacking: {key}"] for key in methods}
    junk = {start: done[f"Growing rubbish: {start}"] for start in starts}
    within_budget = replace(done[WITHIN_BUDGET], inputs=x) if WITHIN_BUDGET in done else None
    deeper = {"confident": replace(done[DEEPER], inputs=x)} if DEEPER in done else {}
    target_class = done.get(SPARED)
    del done

    for key, adv in found.items():
        if not check.reliable or (adv.status == Status.NO_GRADIENT).any():
            with stage(f"Attacking without gradients: {key}"):
                found[key] = ag.strengthen(
                    model, adv, twin=twin, steps=plan.strengthening, batch_size=batch_size, output=output
                )
    found = {key: replace(adv, inputs=x) for key, adv in share_examples(found).items()}  # saved once
    with stage("Measuring the boundary"):
        measure = partial(boundary_curvature, model, samples=plan.boundaries, **running)
        keys = ["l2" if "l2" in found else next(iter(found))] if large else list(found)
        boundaries = overlapped({key: partial(measure, found[key]) for key in keys})
    traces = {}
    if tracing is not None:
        with stage("Tracing"):
            traces = tracing.run(found | deeper | junk, **running)

    result = Audit(
        model=name,
        data=data.name,
        classes=list(data.classes),
        features=list(data.features),
        indices=indices,
        labels=labels,
        predicted=predicted,
        attacked=attacked,
        attacks=found,
        standard=within_budget,
        standard_target_class=target_class,
        confident=deeper.get("confident"),
        rubbish=junk,
        traces=traces,
        boundaries=boundaries,
        check=check,
        calibration=calibration,
        notes=notes,
        seconds=stage.seconds,
        settings={
            "target": target,
            **{key: next(iter(found.values())).settings[key] for key in ("confidence", "bounds", "levels")},
            "calibration_inputs": len(held_out),
            "references": len(tracing.x) if tracing else 0,
            "k": tracing.k if tracing else None,
            "seed": seed,
        },
    )
    if out is not None:
        by_leader(lambda: write_pngs(out, result.examples if png else {}, indices[attacked], result.classes))
        folder.write(out, result)
    return result


def _attackable(
    labels: torch.Tensor, predicted: torch.Tensor, target: int | str | None, classes: int, notes: list[str]
) -> torch.Tensor:
    if message := near_chance(predicted, labels, classes):
        notes.insert(0, message)
        warnings.warn(message, AdvgeomWarning, stacklevel=3)
    attacked = predicted == labels
    if not (target is None or (isinstance(target, str) and target == "random")):
        require_count('target, if not "random",', target, 0)
        attacked &= labels != target
    if not attacked.any():
        raise AdvgeomError(
            f"None of the {len(labels)} inputs is classified correctly"
            f"{' and outside the target class' * (target is not None)}, so there is nothing to attack. "
            "Check the weights, the inputs' scale and the labels' numbering, or raise --samples."
        )
    return attacked
