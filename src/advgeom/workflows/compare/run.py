"""Did a change help? Several models under the same attacks on the same inputs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from advgeom import attacks as ag
from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import subset
from advgeom.core.storage import PathLike
from advgeom.core.validation import near_chance, require_given_counts
from advgeom.data import Source
from advgeom.loading.data_matching import AutoBounds, Names, match_data, settle_bounds
from advgeom.loading.models import Statistic, load_model, model_name
from advgeom.manifold import Trace
from advgeom.models.borrowing import Model, borrowed
from advgeom.models.classifier import as_classifier, open_classifier
from advgeom.models.devices import Device, as_device, placed
from advgeom.models.outputs import Selector, decide
from advgeom.runtime import folder
from advgeom.runtime.stages import Stages, overlapped
from advgeom.workflows.compare.result import Comparison
from advgeom.workflows.evaluation.methods import choose_methods, share_examples
from advgeom.workflows.evaluation.plan import LARGE_SAMPLES, Plan, announce, draw_rows, is_large
from advgeom.workflows.evaluation.tracing import Tracing

Models = Mapping[str, Model | PathLike] | Sequence[Model | PathLike]


@folder.resumes
def compare(
    models: Models,
    data: Source,
    *,
    weights: Sequence[PathLike | None] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    mean: Statistic = None,
    std: Statistic = None,
    shape: Sequence[int] | None = None,
    classes: Names = None,
    label: str | None = None,
    samples: int | None = None,
    effort: float = 1,
    confidence: float = 0.9,
    bounds: AutoBounds = "auto",
    levels: int | None = None,
    references: int | None = None,
    k: int | None = None,
    device: Device = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Comparison:
    """Compare two or more classifiers with the first, on the test inputs that all of them get right.

    Each is calibrated, checked, and attacked with `Minimal` in four norms and with the protocol of
    Paiton et al. (2020): sign steps toward a random class, the same for all, up to `confidence`.
    Every model is also searched along the others' examples, so that hiding gradients gains nothing.

    models: a list, or a dict by name. weights: a state dict file, or None, for each.
    samples: 500, or 100 if a model is large. mean, std: for every model.
    The other options are those of `audit`.
    """
    require_given_counts(1, samples=samples)
    require_given_counts(0, references=references, seed=seed)
    as_device(device)
    notes: list[str] = []
    stage, running = Stages(), dict[str, Any](batch_size=batch_size, output=output)
    with stage("Loading"):
        named = {name: load_model(one, mean=mean, std=std) for name, one in _load(models, weights).items()}
        classifiers = [as_classifier(one, output) for one in named.values()]
        matched = match_data(
            classifiers, data, shape=shape, label=label, classes=classes, batch_size=batch_size
        )
        data, named = matched.data, dict(zip(named, matched.models, strict=True))
        named = {name: placed(one, device, data.x_test[:2]) for name, one in named.items()}
        bounds, bounds_note = settle_bounds(bounds, data)
        notes += filter(None, [*data.notes, bounds_note])
        large = False
        for model in named.values():
            with open_classifier(model, data.x_test[:4], seed=seed, **running) as net:
                large |= is_large(net)
        with borrowed(model, seed):
            indices, held_out = draw_rows(
                len(data.x_test), samples or (LARGE_SAMPLES if large else 500), notes, large
            )
        inputs, labels = data.x_test[indices], data.y_test[indices]
        predicted, tracings = {}, {}
        for name, model in named.items():
            with open_classifier(model, inputs, seed=seed, **running) as net:
                predicted[name] = decide(net.logits(inputs)).to(labels.device)
                if message := near_chance(predicted[name], labels, net.classes):
                    notes.append(f"{name}: {message}")
                if references != 0:
                    tracings[name] = Tracing(net, data, None, references, k, notes)
    attacked = (torch.stack(list(predicted.values())) == labels).all(0)
    if not attacked.any():
        raise AdvgeomError(
            f"None of the {len(labels)} inputs is classified correctly by every model. "
            "Check the weights, the inputs' scale and the labels' numbering, or raise --samples."
        )
    x, y, plan = inputs[attacked], labels[attacked], Plan.of(large, int(attacked.sum()), effort)
    passes = replace(plan, boundaries=0).passes(len(x), 5, effort) + len(held_out) / 2
    announce(model, x, len(named) * passes, sum(len(one.x) for one in tracings.values()), **running)

    descent = ag.SignDescent(step_size=0.005 * (float(x.max() - x.min()) or 1))
    methods = choose_methods("minimal", x, effort) | {"confident": descent}
    calibrations, jobs = {}, dict[Any, Any]()
    for name, model in named.items():
        with stage(f"Calibrating: {name}"):
            held = subset(data.x_test, held_out), data.y_test[held_out]
            calibrations[name] = ag.calibrate(model, *held, seed=seed, **running)
        options = {"bounds": bounds, "seed": seed, **running}
        attack = partial(ag.attack, model, x, y, temperature=calibrations[name].temperature, levels=levels)
        for key, method in reversed(methods.items()):  # a bad confidence is refused first
            goal = {"target": "random", "confidence": confidence} if method is descent else {}
            jobs[name, key] = stage(f"Attacking: {name}")(partial(attack, method, **goal, **options))
        twin = next(other for key, other in named.items() if key != name)
        check = partial(ag.check, model, x, y, twin=twin, **plan.checking, **options)
        jobs[name] = stage(f"Checking: {name}")(check)
    done = overlapped(jobs)
    checks = {name: done[name] for name in named}
    own = {name: {key: done[name, key] for key in methods} for name in named}

    attacks = {}
    traces: dict[str, Trace] = {}
    for name, model in named.items():
        with stage(f"Transferring to: {name}"):
            found = {}
            for key, adv in own[name].items():
                if key != "confident":  # that protocol measures one attack's path, not the least distance
                    adv = ag.transfer(
                        model, adv, *(own[other][key] for other in named if other != name), **running
                    )
                    if not checks[name].reliable:
                        adv = ag.strengthen(model, adv, steps=plan.strengthening, **running)
                found[key] = adv
            attacks[name] = {key: replace(adv, inputs=x) for key, adv in share_examples(found).items()}
        if name in tracings:
            with stage(f"Tracing: {name}"):
                traces |= tracings[name].run(
                    {name: found["confident"]}, controls=0, images=0, seed=seed, **running
                )

    result = Comparison(
        data=data.name,
        indices=indices,
        labels=labels,
        predicted=predicted,
        attacked=attacked,
        attacks=attacks,
        traces=traces,
        checks=checks,
        calibrations=calibrations,
        notes=list(dict.fromkeys(notes)),
        seconds=stage.seconds,
        settings={"confidence": confidence, "effort": effort, "levels": levels, "seed": seed},
    )
    if out is not None:
        folder.write(out, result)
    return result


def _load(models: Models, weights: Sequence[PathLike | None] | None) -> dict[str, Model]:
    """The models under distinct names."""
    if isinstance(models, str | os.PathLike) or not isinstance(models, Mapping | Sequence) or len(models) < 2:
        raise AdvgeomError("A comparison needs two or more models. Pass them as a list, or a dict by name.")
    files = weights or [None] * len(models)
    if isinstance(files, str | os.PathLike) or len(files) != len(models):
        raise AdvgeomError(f"Give weights for each of the {len(models)} models, in their order, or for none.")
    if isinstance(models, Mapping):
        names, models = list(map(str, models)), list(models.values())
    else:
        names = [model_name(file or model) for model, file in zip(models, files, strict=True)]
    if len(set(names)) < len(names):
        names = [f"{name} ({place})" for place, name in enumerate(names, 1)]
    loaded = [load_model(model, weights=file) for model, file in zip(models, files, strict=True)]
    if any(file and loaded.count(model) > 1 for model, file in zip(loaded, files, strict=True)):
        raise AdvgeomError(
            "Two sets of weights went into one module. Name a function that builds a new model."
        )
    return dict(zip(names, loaded, strict=True))
