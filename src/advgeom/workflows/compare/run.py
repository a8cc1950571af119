"""`compare`: take the options, load the models and the data, run the stages, and write the files."""

import inspect
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any

from torch import nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.storage import PathLike
from advgeom.data import Source
from advgeom.data.limits import Rules, Units
from advgeom.loading.data_matching import AutoBounds, Names
from advgeom.loading.models import LoadedModel, Statistic
from advgeom.models.borrowing import Model
from advgeom.models.classifier import as_classifier, unwrapped
from advgeom.models.devices import Device
from advgeom.models.outputs import Selector
from advgeom.models.preprocessing import root
from advgeom.runtime import folder
from advgeom.runtime.stages import Stages
from advgeom.threat.model import ChannelAxis
from advgeom.workflows.audit.result import Audit
from advgeom.workflows.compare.budgets import BudgetChoice, as_budgets
from advgeom.workflows.compare.result import FILES, Comparison
from advgeom.workflows.compare.saved import as_audit, compare_audits
from advgeom.workflows.compare.stages import CompareOptions, run_stages
from advgeom.workflows.evaluation.options import DataOptions, ModelOptions, RunOptions
from advgeom.workflows.evaluation.setup import load_classifier, open_setup
from advgeom.workflows.several import distinct_names, listed, load_several

Models = Mapping[str, Model | PathLike | Audit] | Sequence[Model | PathLike | Audit]
USUAL_SAMPLES = 500  # half of an audit's, since paired ratios vary less than distances
# The options that mean something for saved audits, or can do no harm there.
FOR_AUDITS = {"models", "data", "budget", "norm", "units", "out", "overwrite", "device", "batch_size"}


@folder.resumes
def compare(
    models: Models,
    data: Source | None = None,
    *,
    budget: BudgetChoice = None,
    norm: float | str = math.inf,
    certify: float | None = None,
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
    channel_axis: ChannelAxis = "auto",
    units: Units | None = None,
    constraints: Rules = None,
    mask: PathLike | None = None,
    eot_samples: int | None = None,
    dropout: bool = False,
    reject: Any = None,
    multi_label: bool = False,
    threshold: Any = None,
    references: int | None = None,
    k: int | None = None,
    device: Device = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Comparison:
    """Compare the robustness and the accuracy of classifiers with those of the first.

    Each is calibrated, checked, and attacked with `Minimal` in four norms on the inputs that it gets right.
    It is also searched along the others' examples, so that masking its gradients gains it nothing. Distances
    are compared in pairs, on the inputs that all models get right. Those inputs also go through the protocol
    of Paiton et al. (2020): sign steps toward a random class, the same for all models, up to `confidence`.
    Budgets add a table of clean, robust and certified accuracy.

    Parameters
    ----------
    models
        Two or more, as a list or as a dict by name. Each is anything that `audit` takes, so a `Classifier`
        gives one of them a surrogate or options of its own. They may instead all be saved audits of the same
        inputs under the same rules, as `Audit` objects, folders or files, and then nothing is run.
    data, overwrite, shape, classes, label
        As in `audit`. Saved audits need no data.
    budget, norm
        Measure robust accuracy within one budget or a list of them in `norm`, or in several norms, as in
        `budget={"linf": 8 / 255, "l2": [0.5, 1]}`. The default for saved audits is their own budgets.
    certify
        As in `audit`, for each model and each norm that has a budget.
    out
        The folder for an audit's four files, and for table.tex, table.csv and methods.tex.
    weights
        A checkpoint, or None, for each model.
    mean, std, eot_samples, dropout, reject, multi_label, threshold, output
        As in `audit`, for every model.
    samples
        How many test inputs to compare on: 500, or 100 if a model is large.
    confidence
        The calibrated probability that the sign steps must reach.
    effort, bounds, levels, channel_axis, units, constraints, mask, references, k, device, batch_size, seed
        As in `audit`.

    Returns
    -------
    Comparison
        The attacks on each model, and the differences from the first with their intervals.

    Raises
    ------
    AdvgeomError
        In the same cases as `audit`, and if the models differ in their classes or no input is classified
        correctly by all of them. For saved audits, the message says how their inputs or rules differ.

    Examples
    --------
    >>> import torch
    >>> x, y = torch.tensor([[0.8, 0.2]]), torch.tensor([0])
    >>> models = {"old": lambda v: v, "new": lambda v: v - torch.tensor([0.3, 0])}
    >>> result = compare(models, (x, y, x, y), budget=0.2, references=0)
    >>> [row["robust_accuracy"] for row in result.table()]
    [1.0, 0.0]
    >>> round(result.differences["new"]["linf"].value, 2)
    0.5
    """
    given = dict(locals())
    options = CompareOptions(as_budgets(budget, norm), confidence, certify)
    model_options = ModelOptions(
        mean, std, output, eot_samples, dropout, device, batch_size, reject, multi_label, threshold
    )
    data_options = DataOptions(shape, classes, label, bounds, levels, channel_axis, units, constraints, mask)
    run_options = RunOptions(samples, effort, references, k, seed)

    if isinstance(models, str | os.PathLike) or not isinstance(models, Mapping | Sequence) or len(models) < 2:
        raise AdvgeomError("A comparison needs two or more models. Pass them as a list, or a dict by name.")
    if out is not None:
        folder.claim_others(out, overwrite, FILES)

    if audits := _load_audits(models):
        _require_nothing_to_run(given)
        result = compare_audits(audits, options.budgets, units)
    elif data is None:
        raise AdvgeomError(
            "Models are compared on data. Pass --data (data=), or else the models' saved audits."
        )
    else:
        stage = Stages()
        with ExitStack() as stack:
            with stage("Loading"):
                loaded = _load_models(models, weights, model_options)
                classifiers = [one.model for one in loaded.values()]
                opening = open_setup(
                    classifiers, data, model_options, data_options, run_options, USUAL_SAMPLES
                )
                setup = stack.enter_context(opening)
                if options.budgets:
                    setup.rules.require_named_units("The budget")
            result = run_stages(loaded, setup, options, stage)
    if out is not None:
        folder.write(out, result)
    return result


def _load_audits(models: Models) -> dict[str, Audit]:
    """Load the audits under distinct names, or return none if these are models."""
    audits = [audit for audit in map(as_audit, listed(models)) if audit is not None]
    if not audits:
        return {}
    if len(audits) < len(models):
        raise AdvgeomError(
            f"Only {len(audits)} of the {len(models)} are saved audits. Check the paths, and pass either an "
            "audit of every model or the models themselves."
        )
    own = [audit.model for audit in audits]
    places = [
        Path(str(Path(one).resolve()).removesuffix(folder.RESULTS)).name
        if isinstance(one, str | os.PathLike)
        else name
        for one, name in zip(listed(models), own, strict=True)
    ]
    return dict(zip(distinct_names(models, own, places), audits, strict=True))


def _require_nothing_to_run(given: dict[str, Any]) -> None:
    """Refuse the options that a comparison of saved audits would silently ignore."""
    for name, parameter in inspect.signature(compare).parameters.items():
        value = given[name]
        if name not in FOR_AUDITS and not (
            isinstance(value, str | float | int | None) and value == parameter.default
        ):
            raise AdvgeomError(
                f"Saved audits are not run again, so {name} can have no effect. Leave it out, or pass the "
                "models themselves."
            )


def _load_models(
    models: Models, weights: Sequence[PathLike | None] | None, options: ModelOptions
) -> dict[str, LoadedModel]:
    """Load the models as classifiers, under distinct names."""
    loaded = load_several(models, weights, lambda model, file: load_classifier(model, options, file))
    for first, second in combinations(loaded.values(), 2):
        _require_separate_dropout(first.model, second.model)
    return loaded


def _require_separate_dropout(first: Model, second: Model) -> None:
    """Refuse two models that may need one dropout layer to be on and off at once."""
    if as_classifier(first).dropout == as_classifier(second).dropout:
        return
    one, other = unwrapped(first), unwrapped(second)
    are_modules = isinstance(one, nn.Module) and isinstance(other, nn.Module)
    if not (are_modules and set(root(one).modules()).isdisjoint(root(other).modules())):
        raise AdvgeomError(
            "Only one of two models keeps its dropout on, and they may share layers. Pass each as an "
            "nn.Module of its own, such as a copy.deepcopy."
        )
