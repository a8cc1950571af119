"""`attack`: check the input, divide it into chunks, run a judged search on each, and gather the result."""

import math
import numbers
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks import row_noise
from advgeom.attacks.arguments import for_classes, for_margins, inputs_and_rules
from advgeom.attacks.best_so_far import BestSoFar
from advgeom.attacks.decision.cap import CappedSearch
from advgeom.attacks.fallback import fall_back
from advgeom.attacks.goal import Goal
from advgeom.attacks.judging import JudgedSearch, judge
from advgeom.attacks.margin_goals import margin_goal, restated
from advgeom.attacks.method import Method
from advgeom.attacks.references import References
from advgeom.attacks.result import Adversarial, Status
from advgeom.attacks.search import SearchModel
from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError, UnreliableAttackWarning
from advgeom.core.validation import (
    Bounds,
    as_tensor,
    require_positive,
    warn_near_chance,
)
from advgeom.data.limits import AutoBounds, Rules, Units
from advgeom.data.table_inputs import read_inputs
from advgeom.models.classifier import (
    OpenClassifier,
    as_classifier,
    open_classifier,
)
from advgeom.models.conditions import Margin, as_extra_inputs
from advgeom.models.margins import MarginReader
from advgeom.models.outputs import Selector, magnitude
from advgeom.runtime.runner import Job, Runner
from advgeom.threat.constraints import Constraints, select_inputs
from advgeom.threat.model import ChannelAxis, ThreatModel

CHUNK_VALUES = 1 << 18  # input values that are attacked together; the model sees them in smaller batches
# A small model gets up to this many times as much, while the chunk's activations stay within the bytes below.
# Its late rounds run on a few inputs of each chunk, and cost more in overhead than in passes.
SMALL_MODEL_FACTOR = 4
SMALL_MODEL_BYTES = 1 << 28
# The margin tolerance, as a share of the logits' size, is this many units in their last place ...
ROUNDING_UNITS = 64
LEAST_TOLERANCE = 1e-9  # ... but no less than iterative models in double precision need ...
MOST_TOLERANCE = 1e-4  # ... and no more than this, or in half precision than two units
LEVEL_TEST_ROWS = 256
# What a chunk reports for each input besides its example, with the value for inputs that needed no attack.
DETAILS = {"no_gradient": False, "fell_back": False, "rejected": False, "spread": math.nan, "stage": -1}
SAVED = ("points", "success", "predicted", "confidence", "queries", *DETAILS)
Outcome = dict[str, Any]


def attack(
    model: Any,
    x: Any,
    y: Any,
    method: Method,
    *,
    target: Any = None,
    confidence: float | None = None,
    temperature: float = 1.0,
    bounds: AutoBounds = "auto",
    levels: int | None = None,
    channel_axis: ChannelAxis = "auto",
    constraints: Rules = None,
    units: Units | None = None,
    extra_inputs: Any = None,
    margin: Margin | None = None,
    reference: Any = None,
    fallback: bool = True,
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Adversarial:
    """Search for inputs near `x` that `model` does not classify as `y`.

    Parameters
    ----------
    model
        A module, a function, an estimator or a `Classifier`. It is left as it was.
    x, y
        The inputs, of shape (n, ...) or as a DataFrame, and their classes, which `y` may name as a column. An
        estimator's classes go by its own labels. A multi-label model has a row of zeros and ones per input.
    method
        The attack, such as `attacks.Minimal(norm=2)` or `attacks.Standard(8 / 255)`.
    target
        One class, one per input, or "random" for a wrong class each. None accepts any wrong class. For a
        multi-label model, it is the column of the label that must flip.
    confidence
        The probability that the new class must reach.
    temperature
        Divides the logits before they become probabilities. `calibrate` finds it.
    bounds
        (lower, upper), or None. Each is a number or broadcasts to `x`, so it can differ by feature and input.
        "auto" is (0, 1), or for a DataFrame each column's observed range.
    levels
        The number of evenly spaced values that a feature can take; 256 for 8-bit images.
    channel_axis
        The axis of one input along which features form a pixel, for L0; None counts features. "auto" takes
        the first of three axes, or the last if the shape is that of a channels-last image.
    constraints
        Masks, units and discrete columns that every example obeys. A DataFrame has rules by default, which
        `ColumnRules` changes.
    units
        For a DataFrame, "std" measures distances in standard deviations, and "raw" in the columns' own units.
        The first is the default, but with a budget one of them must be named.
    extra_inputs
        The model's further inputs, which stay fixed: a tensor, a tuple of tensors, or a dict of keyword
        arguments. Each has one row per input.
    margin
        A goal of your own, as a function `margin(output, y)` of a batch. It returns one value or one row per
        input, and the attack succeeds where a value is above zero. `y` then holds whatever it needs.
    reference
        Labelled inputs, as (x, y), a `Dataset` or a `DataLoader`, from which the fallback starts.
    fallback
        Where a method without a budget finds nothing, search from a point of another class. Turn this off
        only to measure a method as it was published.
    batch_size
        Inputs per pass. By default it follows from the model's size.
    seed
        Decides each row's random numbers, together with that row's own values.
    output
        Where the class scores are in the model's output: an index, a key or a function.

    Returns
    -------
    Adversarial
        One row per input. Each success has been confirmed by the model's own output.

    Raises
    ------
    AdvgeomError
        If an argument is invalid, `x` breaks its bounds or constraints, or the model's answer for an input
        depends on the rest of its batch.

    Examples
    --------
    >>> import torch, advgeom as ag
    >>> x, y = torch.tensor([[0.8, 0.2]]), torch.tensor([0])
    >>> result = ag.attack(lambda v: v, x, y, ag.attacks.Minimal(norm=1), bounds=None)
    >>> round(result.distance.item(), 3)
    0.6
    """
    if y is None and margin is None:
        raise AdvgeomError("y is None. Pass the labels, or the model's own predictions if there are none.")
    model = as_classifier(model, output)
    rows_before = model.tally.rows
    given = read_inputs(
        model,
        x,
        y,
        reference=reference,
        bounds=bounds,
        constraints=constraints,
        units=units,
        has_budget=isinstance(method, Method) and method.limit < math.inf,
    )
    model = given.model
    x, constraints = inputs_and_rules(model, given.x, given.constraints)
    goal = margin_goal(model, len(x), given.y, margin, target, confidence)
    conditions = replace(goal, extra_inputs=as_extra_inputs(extra_inputs, len(x)))
    model, y, target, references = (
        for_margins(model, x, given.reference)
        if goal
        else for_classes(model, x, given.y, target, given.reference)
    )
    options = AttackOptions(
        target=target,
        confidence=confidence,
        temperature=temperature,
        bounds=given.bounds,
        levels=levels,
        channel_axis=channel_axis,
        constraints=constraints,
        references=references,
        fallback=fallback,
        seed=seed,
    )
    with open_classifier(model, x, batch_size=batch_size, seed=seed, conditions=conditions) as classifier:
        labels = classifier.as_labels(y, len(x))
        planned = PlannedAttack(classifier, x, labels, method, options, rows_before=rows_before)
        planned.warn_about_inputs()
        result = restated(planned.run(), goal) if goal else planned.run()
    if classifier.access == "labels" and method.query_cap is None and method.in_norm:
        result = _unguided(result)
    if given.schema is not None:
        result = replace(result, schema=given.schema, settings=result.settings | {"rules": list(given.notes)})
    if result.doubts:
        warnings.warn(" ".join(result.doubts), UnreliableAttackWarning, stacklevel=2)
    return result


@dataclass(frozen=True, kw_only=True)
class AttackOptions:
    """The options of `attack` that say what is searched for, with the same meanings."""

    target: Any = None
    confidence: float | None = None
    temperature: float = 1.0
    bounds: Bounds = (0, 1)
    levels: int | None = None
    channel_axis: ChannelAxis = "auto"
    constraints: Constraints | None = None
    references: References | None = None
    fallback: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        confidence = self.confidence
        if confidence is not None and not (isinstance(confidence, numbers.Real) and 0 < confidence < 1):
            raise AdvgeomError(f"confidence is {confidence!r}, but must lie between 0 and 1, such as 0.9.")
        require_positive("temperature", self.temperature)

    @staticmethod
    def of(result: Adversarial) -> "AttackOptions":
        """Return the options with which a result was found, less its references."""
        result.require_plain_goal("Attacking its inputs again")
        names = "confidence", "temperature", "bounds", "levels", "channel_axis", "seed"
        recorded = {name: result.settings[name] for name in names if name in result.settings}
        return AttackOptions(target=result.targets, constraints=result.constraints, **recorded)

    def select(self, rows: Tensor | slice, x: Tensor) -> "AttackOptions":
        """Return the options for some rows of `x`, since bounds and masks can differ by input."""
        bounds, constraints = select_inputs(self.bounds, rows, x), select_inputs(self.constraints, rows, x)
        return replace(self, bounds=bounds, constraints=constraints)

    def settings(self) -> dict[str, Any]:
        """Return what a result records of these options."""
        rules = Constraints.of(self.constraints).settings()
        return {
            "confidence": self.confidence,
            "temperature": self.temperature,
            "bounds": None if self.bounds is None else tuple(map(_storable, self.bounds)),
            "levels": self.levels,
            "channel_axis": self.channel_axis,
            **({"constraints": rules} if rules else {}),
            "seed": self.seed,
        }


class PlannedAttack:
    """An attack on an open classifier, divided into chunks but not yet run.

    `warm_start` holds one earlier example per input. Each counts if it meets the goal. All rows that
    the model has run since its tally stood at `rows_before` count against a method's query cap.
    """

    def __init__(
        self,
        classifier: OpenClassifier,
        x: Tensor,
        labels: Tensor | None,
        method: Method,
        options: AttackOptions,
        warm_start: Tensor | None = None,
        *,
        rows_before: int | None = None,
    ) -> None:
        rows_before = classifier.tally.rows if rows_before is None else rows_before
        if not isinstance(method, Method):
            raise AdvgeomError(
                f"method is {method!r}. Pass an attack with its options, such as attacks.Minimal(norm=2)."
            )
        if not method.in_norm and Constraints.of(options.constraints).settings():
            raise AdvgeomError(f"{type(method).__name__} changes whole images, so it takes no constraints.")
        if options.references is not None and options.references.x.shape[1:] != x.shape[1:]:
            raise AdvgeomError(
                f"The references have shape {tuple(options.references.x.shape[1:])}, and the inputs "
                f"{tuple(x.shape[1:])}. Pass both as the model takes them."
            )
        if method.query_cap is not None:
            classifier = classifier.with_few_probes()
        self.classifier = classifier
        self.method = method
        self.options = options
        self.warm_start = warm_start
        self.threat = ThreatModel.of(
            x,
            norm=method.measure,
            budget=method.limit,
            bounds=options.bounds,
            levels=options.levels,
            channel_axis=options.channel_axis,
            constraints=options.constraints,
        ).to(classifier.device)
        classifier.require_independent_rows()
        self.x = x.clone(memory_format=torch.contiguous_format)
        self.labelled = labels is not None
        self.labels = (
            torch.full((len(x),), -1, device=x.device)
            if labels is None
            else classifier.as_labels(labels, len(x)).to(x.device, copy=True)
        )
        self.keys = row_noise.keys(self.x, options.seed)
        self.targets = _targets(options.target, self.labels, classifier, self.keys)
        if options.confidence is not None and classifier.access == "labels":
            raise AdvgeomError("confidence needs scores, but the model gives only labels. Leave it out.")
        self.goal = Goal(
            self.targets is not None, options.confidence, options.temperature, classifier.reject_class
        )
        self.clean = judge(classifier.at(torch.arange(len(x))), self.goal, self.x, self.labels, self.targets)
        self.spent = torch.ones_like(self.labels)  # the queries that each input has cost before its search
        if method.query_cap is not None:
            rows = torch.arange(len(x), device=x.device)
            self.spent = (classifier.tally.rows - rows_before + rows) // max(1, len(x))
        pending = (~self.clean.met).nonzero()[:, 0]
        chunks = math.ceil(len(pending) / chunk_rows(classifier))
        self.parts = pending.tensor_split(chunks) if chunks else ()

    def warn_about_inputs(self) -> None:
        """Warn of inputs that are valid but probably not what was meant."""
        if not isinstance(self.classifier.read, MarginReader):
            warn_near_chance(self.clean.predicted, self.labels, self.classifier.classes)
        rows = self.threat.flatten(self.x[:LEVEL_TEST_ROWS])
        if self.threat.levels is not None and not self.threat[:LEVEL_TEST_ROWS].contains(rows, rows).all():
            levels = self.threat.levels
            message = f"The inputs are not on the {levels} levels, so each distance includes their rounding."
            warnings.warn(message, UnreliableAttackWarning, stacklevel=3)

    @property
    def job(self) -> Job[Tensor, Outcome]:
        """The chunks, for a `Runner`."""
        return Job(
            title=type(self.method).__name__,
            parts=self.parts,
            compute=self._search,
            key=self._key,
            replay=lambda rows, outcome: self.classifier.at(rows).logits(outcome["points"]),
            warm_start=lambda rows, outcome: self._search(rows, outcome["points"]),
            seed=self.options.seed,
        )

    def run(self) -> Adversarial:
        """Run the chunks, and return the result."""
        return self.result(Runner.current().map(self.job))

    def task(self, rows: Tensor, warm_start: Tensor | None = None) -> Task:
        """Build the task for some of the inputs."""
        device = self.classifier.device
        threat = self.threat[rows]
        clean = threat.flatten(self.x[rows])
        logits = self.clean.logits[rows].to(device)
        falls_back = self.options.fallback and self.threat.budget == math.inf
        return Task(
            search=SearchModel(self.classifier),
            goal=self.goal,
            threat=threat,
            best_so_far=BestSoFar(clean, self.method.strongest),
            rows=torch.arange(len(rows), device=device),
            source=rows.to(device),
            clean=clean,
            logits=logits,
            label=self.labels[rows].to(device),
            target=None if self.targets is None else self.targets[rows].to(device),
            tolerance=margin_tolerance(logits, self.classifier.precision).to(clean),
            key=self.keys[rows].to(device),
            warm_start=clean[:, :0]
            if warm_start is None
            else threat.perturbation(clean, threat.flatten(warm_start)),
            references=self.options.references,
            fallback=fall_back if falls_back else None,
        )

    def result(self, outcomes: Iterable[Outcome]) -> Adversarial:
        """Gather the chunks' outcomes. An input without an example keeps its clean values."""
        columns = self._clean_columns()
        notes = self.classifier.notes
        adaptations: list[str] = []
        for rows, outcome in zip(self.parts, outcomes, strict=True):
            for name, values in self._chunk_columns(rows, outcome).items():
                columns[name][rows] = values.to(columns[name])
            notes += outcome["notes"]
            adaptations += outcome["adaptations"]
        result = Adversarial(
            inputs=self.x,
            labels=self.labels if self.labelled else None,
            targets=self.targets,
            norm=self.method.measure,
            **columns,
            abstained=None if self.goal.reject is None else self.clean.predicted == self.goal.reject,
            adaptations=list(dict.fromkeys(adaptations)),
            notes=list(dict.fromkeys(notes)),
            settings=self.method.describe() | self.options.settings() | self.classifier.settings(),
        )
        return self.method.finish(result)

    def _clean_columns(self) -> dict[str, Any]:
        """Return the result's columns as they stand for inputs that need no attack."""
        details = {
            name: torch.full((len(self.x),), value, device=self.x.device) for name, value in DETAILS.items()
        }
        return details | {
            "examples": self.x.clone(),
            "predicted": self.clean.predicted.clone(),
            "confidence": self.clean.confidence.clone(),
            "status": torch.full_like(self.labels, Status.ALREADY_MET, dtype=torch.int8),
            "queries": self.spent.clone(),
        }

    def _chunk_columns(self, rows: Tensor, outcome: Outcome) -> dict[str, Tensor]:
        """Return the same columns for the attacked inputs `rows`."""
        found = {name: outcome[name].to(self.x.device) for name in SAVED}
        success = found["success"]
        failure = torch.where(found["no_gradient"], Status.NO_GRADIENT, Status.NOT_FOUND)
        return {name: found[name] for name in DETAILS} | {
            "examples": found["points"].where(success.view(-1, *[1] * (self.x.ndim - 1)), self.x[rows]),
            "predicted": found["predicted"].where(success, self.clean.predicted[rows]),
            "confidence": found["confidence"].where(success, self.clean.confidence[rows]),
            "status": failure.masked_fill(success, Status.FOUND),
            "queries": self.spent[rows] + found["queries"],
        }

    def _search(self, rows: Tensor, earlier: Tensor | None = None) -> Outcome:
        """Compute one chunk. `earlier` holds another run's points, which only warm-start the search."""
        warm_start = earlier if self.warm_start is None else self.warm_start[rows]
        search = JudgedSearch(self.classifier, self.method)
        if self.method.query_cap is not None:
            search = CappedSearch(self.classifier, self.method, spent=int(self.spent.max()))
        found = search.run(self.task(rows, warm_start))
        found.points = self.threat.unflatten(found.points).to(self.x.dtype)
        notes = self.classifier.as_stochastic().notes if found.stochastic.any() else []
        if found.batch_dependent.any():
            notes.append("The model's scores for some examples depend on the other inputs in their batch.")
        adaptations = [f"BPDA through {cut}" for cut in sorted(search.cuts)]
        if self.classifier.surrogate is not None and self.method.uses_gradients:
            adaptations.append("BPDA through the given surrogate")
        if found.stochastic.any():
            adaptations.append(f"EOT over {self.classifier.as_stochastic().draws} passes")
        tensors = {name: getattr(found, name).cpu() for name in SAVED}
        return tensors | {"notes": notes, "adaptations": adaptations}

    def _key(self) -> tuple[Any, ...]:
        references = self.options.references
        data = self.x, self.labels, self.targets, self.warm_start, references and references.excerpt()
        return self.classifier.fingerprint, self.method, self.options.settings(), self.options.fallback, data


def run_together(attacks: Sequence[PlannedAttack]) -> list[Adversarial]:
    """Run independent attacks. Workers do not wait for each other between them."""
    outcomes = Runner.current().map_together([planned.job for planned in attacks])
    return [planned.result(found) for planned, found in zip(attacks, outcomes, strict=True)]


def attack_again(
    classifier: OpenClassifier,
    result: Adversarial,
    method: Method,
    warm_start: Adversarial | None = None,
    *,
    fallback: bool = False,
    references: References | None = None,
) -> Adversarial:
    """Run another method on the inputs and goal of `result`, knowing the examples of `warm_start`."""
    options = replace(AttackOptions.of(result), fallback=fallback, references=references)
    examples = None if warm_start is None else warm_start.examples
    return PlannedAttack(classifier, result.inputs, result.labels, method, options, examples).run()


def chunk_rows(classifier: OpenClassifier) -> int:
    """Return the most inputs that are attacked together."""
    usual = CHUNK_VALUES // classifier.sample[0].numel()
    if_small = min(SMALL_MODEL_FACTOR * usual, SMALL_MODEL_BYTES // classifier.row_bytes)
    return max(classifier.batch_size, usual, if_small)


def margin_tolerance(logits: Tensor, precision: float) -> Tensor:
    """Return a margin for each row that is safely above rounding, which changes with the batch size."""
    share = min(max(ROUNDING_UNITS * precision, LEAST_TOLERANCE), max(2 * precision, MOST_TOLERANCE))
    return share * magnitude(logits)


def _unguided(result: Adversarial) -> Adversarial:
    """Mark the failures of a method that follows scores, on a model that gives none, as no evidence."""
    assert result.no_gradient is not None
    status = result.status.masked_fill(~result.success, Status.NO_GRADIENT)
    return replace(result, status=status, no_gradient=result.no_gradient | ~result.success)


def _targets(target: Any, labels: Tensor, classifier: OpenClassifier, keys: Tensor) -> Tensor | None:
    if target is None:
        return None
    if isinstance(target, str):
        if target != "random":
            raise AdvgeomError(f'target is {target!r}. Pass a class index, one per input, or "random".')
        classes = classifier.real_classes.to(labels.device)
        steps = 1 + (row_noise.draw(keys, 1, torch.float32)[:, 0] * (len(classes) - 1)).long()
        return classes[(torch.searchsorted(classes, labels) + steps) % len(classes)]
    target = as_tensor(target, "target")
    target = target.expand(len(labels)) if target.ndim == 0 else target
    return classifier.as_labels(target, len(labels), "target").to(labels.device, copy=True)


def _storable(bound: Any) -> Tensor | float | None:
    if bound is None or isinstance(bound, int | float):
        return bound
    return as_tensor(bound, "bounds").cpu().clone()
