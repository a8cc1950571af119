"""Running an attack: divide the inputs into chunks, run a judged search on each, and gather the result."""

import math
import numbers
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks import row_noise
from advgeom.attacks.best_so_far import BestSoFar
from advgeom.attacks.decision.cap import CappedSearch
from advgeom.attacks.fallback import fall_back
from advgeom.attacks.goal import Goal
from advgeom.attacks.judging import JudgedSearch, judge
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
from advgeom.models.classifier import (
    OpenClassifier,
)
from advgeom.models.margins import MarginReader
from advgeom.models.outputs import magnitude
from advgeom.runtime.runner import Job, Runner, Watch, unwatched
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

    `warm_start` holds one earlier example per input. Each counts if it meets the goal. `guide` holds
    one too, found in another norm, or else the input itself. `Minimal` judges by it whether a short
    start will do. All rows that the model has run since its tally stood at `rows_before` count against a
    method's query cap.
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
        guide: Tensor | None = None,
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
        self.guide = guide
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
        # Each chunk takes inputs from all over, so that the first is a fair sample even of sorted data.
        self.parts = [pending[first::chunks].contiguous() for first in range(chunks)]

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
            guides=self.guide,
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
        earlier = self.warm_start, self.guide
        data = self.x, self.labels, self.targets, earlier, references and references.excerpt()
        return self.classifier.fingerprint, self.method, self.options.settings(), self.options.fallback, data


def run_together(attacks: Sequence[PlannedAttack], watch: Watch = unwatched) -> list[Adversarial]:
    """Run independent attacks. Workers do not wait for each other between them. `watch` sees each chunk."""
    outcomes = Runner.current().map_together([planned.job for planned in attacks], watch)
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
