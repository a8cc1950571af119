"""Attacks that do not take the model's own gradient at its word, for when it is masked."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from advgeom.attacks.arguments import for_classes
from advgeom.attacks.decision import decision_based_for
from advgeom.attacks.line_search import search_line
from advgeom.attacks.method import Method
from advgeom.attacks.minimal import Minimal
from advgeom.attacks.minimal.method import WithoutShortStart
from advgeom.attacks.minimal.rounds import Refinement
from advgeom.attacks.references import References
from advgeom.attacks.result import Adversarial, Status
from advgeom.attacks.run import attack_again
from advgeom.attacks.square import ShrinkingSquare, Square
from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count
from advgeom.data.table_inputs import encoded_reference
from advgeom.data.table_models import for_schema
from advgeom.models.borrowing import Model
from advgeom.models.classifier import Classifier, OpenClassifier, as_classifier, open_classifier
from advgeom.models.outputs import Selector

SOURCE_QUERIES = 1000  # per input at effort 1, for examples of a similar model that has no gradients either
AVERAGED_STEPS = 200  # the most for `Averaged`, whose average spans a quarter of them


@dataclass(frozen=True)
class Transfer(Method):
    """Search along the perturbations that fooled another model, which arrive as the task's warm start."""

    norm: float
    budget: float

    @property
    def uses_gradients(self) -> bool:
        return False

    def run(self, task: Task) -> None:
        search_line(task, task.warm_start)


@dataclass(frozen=True)
class Averaged(Method):
    """Refine the warm start by a long average of gradients under noise, in which a fine ripple cancels."""

    norm: float
    steps: int

    def run(self, task: Task) -> None:
        Refinement(steps=self.steps, rate=0.3, noise=0.3, memory=0.98).run(task)


def transfer(
    model: Model,
    adv: Adversarial,
    *others: Adversarial,
    batch_size: int | None = None,
    output: Selector = None,
) -> Adversarial:
    """Search a model along the perturbations that fooled other models.

    Parameters
    ----------
    model, batch_size, output
        As in `attack`.
    adv
        An attack on `model`, which gives the goal, bounds, levels, constraints and any budget.
    others
        Attacks on other models, from the same inputs.

    Returns
    -------
    Adversarial
        For each input, the nearest of its example in `adv` and of those found here.

    Raises
    ------
    AdvgeomError
        If the results come from different inputs.
    """
    adv.require_plain_goal("transfer")
    if not all(_same(other.inputs, adv.inputs) for other in others):
        raise AdvgeomError("These results come from different inputs. Attack every model on the same ones.")
    method = Transfer(adv.norm, adv.budget)
    seed = adv.settings["seed"]
    model = _for_result(model, adv, output)
    with open_classifier(model, adv.inputs, batch_size=batch_size, seed=seed) as classifier:
        return improved(adv, [attack_again(classifier, adv, method, other) for other in others])


def strengthen(
    model: Model,
    adv: Adversarial,
    *,
    twin: Model | None = None,
    reference: Any = None,
    steps: int = 2000,
    batch_size: int | None = None,
    output: Selector = None,
) -> Adversarial:
    """Improve an attack's result by gradient-free searches, and by transfer from a similar model.

    `DecisionBased` runs on every model, and Square on those that give scores. Neither is always the better:
    the first wins in L2 and on tables, and the second in Linf and the sparse norms on images.
    A result of `Minimal` is first refined with averaged gradients, after the usual rounds for any input that
    took only the short start.

    Parameters
    ----------
    model, reference, batch_size, output
        As in `attack`.
    adv
        An attack on `model`, which gives the goal, bounds, levels, constraints and any budget.
    twin
        A similar model with sound gradients, from which examples are transferred.
    steps
        The queries per input of each gradient-free search.

    Returns
    -------
    Adversarial
        For each input, the nearest of its example in `adv` and of those found here.

    Raises
    ------
    AdvgeomError
        If `steps` is no positive whole number.
    """
    require_count("steps", steps)
    adv.require_plain_goal("strengthen")
    reference = encoded_reference(reference, adv.schema, adv.inputs.dtype)
    model, _, _, references = for_classes(_for_result(model, adv, output), adv.inputs, [], None, reference)
    unbounded = adv.budget == math.inf
    square = ShrinkingSquare(adv.norm, steps) if unbounded else Square(adv.budget, norm=adv.norm, steps=steps)
    with open_classifier(model, adv.inputs, batch_size=batch_size, seed=adv.settings["seed"]) as classifier:
        if twin is not None:
            adv = improved(adv, [transfer_from(twin, classifier, adv)])
        if classifier.access == "gradients" and adv.settings["method"] == Minimal.__name__:
            adv = _by_more_gradients(classifier, adv, min(steps, AVERAGED_STEPS))
        adv = improved(adv, [_by_decisions(classifier, adv, steps, references)])
        if classifier.access != "labels":
            found = attack_again(classifier, adv, square, adv, fallback=True, references=references)
            adv = improved(adv, [found])
    return replace(adv, settings={**adv.settings, "strengthened": True})


def _by_more_gradients(classifier: OpenClassifier, adv: Adversarial, steps: int) -> Adversarial:
    """Go on from a result of `Minimal` with the rounds that it left out, and then with `Averaged`."""
    if len(rows := took_short_start(adv)):
        usual = by_usual_starts(classifier, adv[rows], adv.settings["effort"])
        adv = replace(with_nearer(adv, rows, usual), queries=adv.queries.index_add(0, rows, usual.queries))
    return improved(adv, [attack_again(classifier, adv, Averaged(adv.norm, steps), adv)]) if adv.norm else adv


def _by_decisions(
    classifier: OpenClassifier, adv: Adversarial, steps: int, references: References | None
) -> Adversarial:
    """Go on from a result by decisions alone. Under a budget, only the inputs that withstood it are tried."""
    method = decision_based_for(classifier, adv.norm, steps)
    if adv.budget == math.inf:
        return attack_again(classifier, adv, method, adv, references=references)
    rows = (~adv.success).nonzero()[:, 0]
    found = attack_again(classifier, adv[rows], method, references=references)
    examples = adv.examples.index_put((rows,), found.examples)
    within = attack_again(classifier, adv, Transfer(adv.norm, adv.budget), replace(adv, examples=examples))
    return replace(within, queries=within.queries.index_add(0, rows, found.queries))


def transfer_from(
    source: Model, classifier: OpenClassifier, adv: Adversarial, effort: float = 1
) -> Adversarial:
    """Find the nearest examples for `classifier` in the directions that fool `source`."""
    output = None if isinstance(source, Classifier) else classifier.output
    with open_classifier(_for_result(source, adv, output), adv.inputs, seed=adv.settings["seed"]) as other:
        method: Method = Minimal(adv.norm, effort=effort)
        if other.access != "gradients":
            method = decision_based_for(other, adv.norm, math.ceil(SOURCE_QUERIES * effort))
        theirs = attack_again(other, adv, method)
    return attack_again(classifier, adv, Transfer(adv.norm, adv.budget), theirs)


def _same(first: Tensor, second: Tensor) -> bool:
    """Say whether two sets of inputs are equal, with missing values in the same places."""
    return first.shape == second.shape and bool(((first == second) | first.isnan() & second.isnan()).all())


def _for_result(model: Model, adv: Adversarial, output: Selector) -> Classifier:
    """Return a classifier that takes the result's inputs, which may be the encoded rows of a DataFrame."""
    return for_schema(as_classifier(model, output), adv.schema, adv.inputs[:2])


def improved(adv: Adversarial, attempts: list[Adversarial]) -> Adversarial:
    """Merge further attempts into a result, keeping the nearest examples and adding up the queries."""
    return replace(adv.nearest(*attempts), queries=adv.queries + sum(attempt.queries for attempt in attempts))


def with_nearer(adv: Adversarial, rows: Tensor, *others: Adversarial) -> Adversarial:
    """Give a result the nearer examples of attacks on some of its rows."""
    best = adv[rows].nearest(*others)
    merged: dict[str, Any] = {
        name: getattr(adv, name).index_put((rows,), getattr(best, name))
        for name in ("examples", "predicted", "confidence", "status")
    }
    return replace(adv, **merged, notes=best.notes, adaptations=best.adaptations)


def by_usual_starts(classifier: OpenClassifier, adv: Adversarial, effort: float) -> Adversarial:
    """Attack a result's inputs again with the rounds of `Minimal` that the short start replaces."""
    return attack_again(classifier, adv, WithoutShortStart(adv.norm, effort=effort))


def took_short_start(adv: Adversarial) -> Tensor:
    """Return the rows that an attack by `Minimal` settled in a single start."""
    single = adv.spread is not None and adv.spread.isnan()
    return ((adv.status == Status.FOUND) & single).nonzero()[:, 0]
