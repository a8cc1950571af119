"""`harden`: take the options, load the model and the data, train a copy, write it, and compare the two."""

import json
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from advgeom.attacks.run import AttackOptions
from advgeom.core.errors import AdvgeomError, AdvgeomWarning
from advgeom.core.seeding import seeded
from advgeom.core.storage import PathLike, remove_file, write_atomically
from advgeom.data import Data, Source
from advgeom.data.limits import Rules, Units
from advgeom.loading.data_matching import AutoBounds, Names, settle_limits
from advgeom.loading.models import Statistic
from advgeom.models.classifier import Classifier, as_classifier
from advgeom.models.devices import Device
from advgeom.models.outputs import Selector
from advgeom.runtime import folder
from advgeom.runtime.hashing import digest, installation
from advgeom.runtime.resuming import WORK
from advgeom.runtime.runner import Runner
from advgeom.runtime.workers import by_leader, workers
from advgeom.threat import Constraints
from advgeom.threat.model import ChannelAxis
from advgeom.training.hardening import Hardening, HardeningOptions
from advgeom.training.trainee import Trainee
from advgeom.workflows.compare.result import FILES as TABLES
from advgeom.workflows.compare.run import compare
from advgeom.workflows.evaluation.options import DataOptions, ModelOptions, RunOptions
from advgeom.workflows.evaluation.setup import Setup, load_classifier, open_setup
from advgeom.workflows.harden.models import trainable_module, with_weights, write_weights
from advgeom.workflows.harden.record import notes, record

WEIGHTS = "hardened.safetensors"
RECORD = "training.json"


def harden(
    model: Any,
    data: Source,
    *,
    budget: float,
    norm: float = math.inf,
    method: Literal["pgd", "trades"] = "pgd",
    epochs: int | None = None,
    steps: int | None = None,
    step_size: float | None = None,
    batch_size: int | None = None,
    beta: float | None = None,
    held_out: int | None = None,
    weights: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    mean: Statistic = None,
    std: Statistic = None,
    shape: Sequence[int] | None = None,
    classes: Names = None,
    label: str | None = None,
    bounds: AutoBounds = "auto",
    levels: int | None = None,
    channel_axis: ChannelAxis = "auto",
    units: Units | None = None,
    constraints: Rules = None,
    mask: PathLike | None = None,
    samples: int | None = None,
    effort: float = 1,
    eot_samples: int | None = None,
    dropout: bool = False,
    reject: Any = None,
    references: int | None = None,
    k: int | None = None,
    device: Device = "auto",
    seed: int = 0,
    output: Selector = None,
) -> nn.Module:
    """Fine-tune a copy of a classifier so that it resists perturbations within a budget.

    PGD training minimises the cross-entropy at the worst input that a short attack finds (Madry et al. 2018).
    TRADES minimises CE(f(x), y) + beta * max KL(f(x) || f(x')) (Zhang et al. 2019). The budget grows over the
    first 30% of the run. The weights that are kept are those with the best robust accuracy on a held-out part
    of the training data. The test data serves only the closing comparison.

    Parameters
    ----------
    model
        A PyTorch module, a `Classifier` around one, or a name as in `audit`. It is left as it was.
    data
        As in `audit`.
    budget
        The largest distance to resist, which papers call epsilon.
    norm
        1, 2 or `math.inf`.
    method
        "pgd" or "trades".
    epochs
        The passes over the training set: 5, or up to 50 for a small one.
    steps
        The attack's steps for each batch: 2 in Linf, 3 in L2 and 10 in L1. They double if catastrophic
        overfitting is found.
    step_size
        The peak learning rate. By default it falls with the root of the number of weights.
    batch_size
        The inputs in one step, over all workers together: 64, or down to 16 for a short run.
    beta
        For TRADES, how much robustness counts against clean accuracy. The default is 6.
    held_out
        How many training inputs choose the weights, and are not trained on: a tenth, and at most 500.
    out
        The folder for hardened.safetensors, training.json and the files of `compare`. An interrupted run with
        an `out` continues when the same call is made again. Without one, nothing is written or compared.
    samples
        How many test inputs to compare on, as in `compare`. With 0 there is no comparison.
    weights, overwrite, mean, std, shape, classes, label, bounds, channel_axis, device, seed, output
        As in `audit`.
    units, constraints, mask
        As in `audit`. A table needs its `units` named, and a mask must be the same for all inputs.
    levels, effort, eot_samples, dropout, reject, references, k
        As in `audit`, for the comparison.

    Returns
    -------
    nn.Module
        The hardened model in evaluation mode. For a module it has the same class, device and frozen
        parameters, and takes the same inputs. For a name it has the form that `load_model` gives.

    Raises
    ------
    AdvgeomError
        If the model is no PyTorch module that can be trained, an option is invalid, `out` holds a finished
        run or the model's own weights, or training diverges.

    Examples
    --------
    >>> x = torch.tensor([[0.1], [0.9]]).repeat(20, 1)
    >>> y = torch.tensor([0, 1]).repeat(20)
    >>> better = harden(nn.Linear(1, 2), (x, y, x, y), budget=0.2, step_size=0.5, epochs=20)
    >>> better(torch.tensor([[0.3], [0.7]])).argmax(1)
    tensor([0, 1])
    """
    options = HardeningOptions(
        budget=budget,
        norm=norm,
        method=method,
        epochs=epochs,
        steps=steps,
        step_size=step_size,
        batch_size=batch_size,
        beta=beta,
        held_out=held_out,
        seed=seed,
    )
    model_options = ModelOptions(mean, std, output, eot_samples, dropout, device, batch_size, reject)
    data_options = DataOptions(shape, classes, label, bounds, levels, channel_axis, units, constraints, mask)
    run_options = RunOptions(samples or None, effort, references, k, seed)
    _protect_weights(out, model, weights)

    with workers(), folder.running(out, overwrite), torch.inference_mode(False):
        with seeded(seed):  # A factory's random weights are then the same for each worker and after a kill.
            before = as_classifier(load_classifier(model, model_options, weights).model)
        before = before.with_model(trainable_module(before))
        job = _prepare(before, data, model_options, data_options, run_options, options)
        outcome = job.hardening.run(None if out is None else _claim(Path(out), overwrite, job.key))
        for note in notes(outcome):
            warnings.warn(note, AdvgeomWarning, stacklevel=2)
        trained = job.hardening.trainee.model
        after = before.with_model(with_weights(trainable_module(before), trained))
        if out is not None:
            by_leader(lambda: _write(Path(out), trainable_module(after), record(outcome)))
        if out is not None and samples != 0:
            # The data has been read, so both models are compared on the very split that training left alone.
            shared = vars(run_options) | vars(replace(data_options, shape=None, label=None))
            models = {"before": before, "after": after}
            result = compare(
                models, job.data, budget=budget, norm=norm, device=device, batch_size=batch_size, **shared
            )
            folder.write(out, result)
    if isinstance(model, str | os.PathLike):
        return trainable_module(after)
    return with_weights(trainable_module(model), trained)


class _Job(NamedTuple):
    """A run that is ready to start, the data as it was matched, and a hash of all that decides the result."""

    hardening: Hardening
    data: Data
    key: str


def _prepare(
    model: Classifier,
    source: Source,
    model_options: ModelOptions,
    data_options: DataOptions,
    run_options: RunOptions,
    options: HardeningOptions,
) -> _Job:
    """Match the data to the model as an audit would, and make the copy that is trained."""
    frozen = [not weight.requires_grad for weight in trainable_module(model).parameters()]
    probe = replace(run_options, samples=None)  # Two test inputs show whether the rules differ by input.
    with open_setup([model], source, model_options, data_options, probe, usual_samples=2) as setup:
        (classifier,), data = setup.classifiers, setup.data
        trainee = Trainee(classifier, frozen)
        valid = _valid_in_training(setup, data_options)
        key = ""
        if Runner.current().records:
            inputs = data.x_train, data.y_train, valid.settings()
            key = digest(installation(), classifier.fingerprint, frozen, inputs, asdict(options))
    team = Runner.current().team
    if team is not None and len(set(team.exchange(key))) > 1:
        raise AdvgeomError("The workers differ in their model, data or options. Give all of them the same.")
    return _Job(Hardening(trainee, data.x_train, data.y_train, valid, options), data, key)


def _valid_in_training(setup: Setup, given: DataOptions) -> AttackOptions:
    """Return the bounds and constraints of the training inputs, by the rules that an audit would apply."""
    setup.rules.require_named_units("The budget")
    constraints = setup.attack_options.constraints
    mask = Constraints.of(constraints).mask
    if mask is not None and mask.ndim == setup.inputs.ndim and len(mask) > 1:
        raise AdvgeomError(
            "A mask for each test input says nothing of the training inputs. Give one for all."
        )
    limits = settle_limits(setup.data, None, given.bounds, given.constraints, given.units, split="train")
    return replace(setup.attack_options, bounds=limits.bounds, references=None, levels=None)


def _protect_weights(out: PathLike | None, *sources: Any) -> None:
    """Refuse to write over the file that the model comes from, whatever `overwrite` says."""
    if out is None or not (target := Path(out, WEIGHTS)).exists():
        return
    for source in sources:
        path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        if path is not None and path.exists() and path.samefile(target):
            raise AdvgeomError(
                f"{source} holds the weights to start from, and is kept. Choose another --out."
            )


def _claim(out: Path, overwrite: bool, key: str) -> Path:
    """Name the run's checkpoint, and refuse to replace any file that it did not write before a kill."""
    checkpoint = out / WORK / f"{key}.checkpoint"
    by_leader(lambda: folder.claim(out, overwrite or checkpoint.exists(), WEIGHTS, RECORD, *TABLES))
    return checkpoint


def _write(out: Path, model: nn.Module, training: dict[str, Any]) -> None:
    """Write the weights and the record. An earlier run's comparison must never stand beside them."""
    for name in (*folder.FILES, *TABLES):
        remove_file(out / name)
    write_weights(out / WEIGHTS, model)
    write_atomically(out / RECORD, json.dumps(training, indent=2) + "\n")
