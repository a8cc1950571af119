"""The sets of examples that get traced, and their controls."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_inputs, as_labels
from advgeom.manifold.noise import scramble
from advgeom.models.classifier import OpenClassifier
from advgeom.threat import ThreatModel
from advgeom.threat.constraints import Constraints


@dataclass(frozen=True)
class BatchOptions:
    """What a plain batch of examples needs, and an attack's result holds itself. `trace` describes them."""

    labels: Any
    clean: Any
    rubbish: bool
    constraints: Constraints | None

    def constraints_of(self, examples: Any) -> Constraints:
        """Return the rules that a set of examples obeys."""
        own = isinstance(examples, Adversarial)
        return Constraints.of(examples.settings.get("constraints") if own else self.constraints)


@dataclass(frozen=True)
class ExampleSet:
    """A set of n examples on the CPU, of which m are traced.

    Attributes
    ----------
    labels, predicted
        The original and the predicted class of all n. Rubbish has no labels.
    rows
        The indices of the m traced examples, in ascending order.
    examples, clean
        The m traced examples, and their clean inputs if those are known.
    threat
        The rules of those m, if their clean inputs are known.
    """

    labels: Tensor | None
    predicted: Tensor
    rows: Tensor
    examples: Tensor
    clean: Tensor | None
    threat: ThreatModel | None

    @property
    def pairs(self) -> Tensor:
        """Each traced example's original class, or -1 for none, and its predicted class, as (m, 2)."""
        original = torch.full_like(self.predicted, -1) if self.labels is None else self.labels
        return torch.stack([original, self.predicted], 1)[self.rows]

    @property
    def unperturbed(self) -> Tensor:
        """Which of the n examples are traced and known to equal their clean input."""
        mask = torch.zeros(len(self.predicted), dtype=torch.bool)
        if self.clean is not None:
            mask[self.rows] = self.examples.isclose(self.clean, 0, 0, equal_nan=True).flatten(1).all(1)
        return mask

    def draw(self, limit: int | None, generator: torch.Generator) -> Tensor:
        """Pick at most `limit` of the m examples at random. A smaller draw is part of a larger one."""
        return torch.randperm(len(self.rows), generator=generator)[:limit].sort().values

    def controls(self, limit: int | None, seed: int) -> dict[str, "ExampleSet"]:
        """Return the clean inputs, and those plus noise, for at most `limit` rows drawn at random."""
        if self.clean is None or self.threat is None or limit == 0:
            return {}
        generator = torch.Generator().manual_seed(seed)
        drawn = self.draw(limit, generator)
        clean = self.clean[drawn]
        noisy = scramble(clean, self.examples[drawn], self.threat[drawn], generator) if len(drawn) else clean
        sets = {"clean": clean, "noise": noisy}
        return {
            name: replace(self, rows=self.rows[drawn], examples=x, clean=None, threat=None)
            for name, x in sets.items()
        }

    def shown(self, among: Tensor, limit: int | None) -> Tensor:
        """Pick at most `limit` examples from a mask of the m: from each pair in turn, the commonest first."""
        pair = self.pairs[among].unique(dim=0, return_inverse=True)[1]
        counts = pair.bincount()
        pair, by_pair = pair.sort(stable=True)
        turn = torch.arange(len(pair)) - (counts.cumsum(0) - counts)[pair]
        order = by_pair[(turn * (len(pair) + 1) - counts[pair]).argsort(stable=True)]
        return among.nonzero()[order[:limit], 0]


def example_set(classifier: OpenClassifier, value: Any, batch: BatchOptions) -> ExampleSet:
    """Classify a set of examples afresh, and pick those to trace."""
    rules = batch.constraints_of(value)
    adv = value if isinstance(value, Adversarial) else None
    _require_consistent(batch, adv is not None)
    if adv is not None:
        adv.require_plain_goal("trace")
    value, labels, clean = (
        (value, batch.labels, batch.clean) if adv is None else (adv.examples, adv.labels, adv.inputs)
    )
    examples = _as_model_inputs(classifier, value, "examples", rules)
    predicted = classifier.predict(examples)
    if labels is None:
        traced = torch.ones(len(examples), dtype=torch.bool) if adv is None else adv.success.cpu()
        clean = None
    else:
        labels = as_labels(labels, len(examples), classifier.classes, "labels").to("cpu", copy=True)
        traced = predicted != labels
    rows = (traced & (predicted >= 0)).nonzero()[:, 0]
    if clean is None:
        return ExampleSet(labels, predicted, rows, examples[rows], None, None)
    clean = _as_model_inputs(classifier, clean, "clean", rules)
    if len(clean) != len(examples):
        raise AdvgeomError(
            f"There are {len(examples)} examples and {len(clean)} clean inputs. Pass one for each."
        )
    threat = ThreatModel.of(clean, bounds=None, constraints=rules) if adv is None else adv.threat
    return ExampleSet(labels, predicted, rows, examples[rows], clean[rows], threat.to(clean.device)[rows])


def _require_consistent(batch: BatchOptions, from_attack: bool) -> None:
    given = any(option is not None for option in (batch.labels, batch.clean, batch.constraints))
    if from_attack and (given or batch.rubbish):
        raise AdvgeomError(
            "An attack's result holds its labels, inputs and constraints. Leave out labels=, clean=, "
            "rubbish= and constraints=."
        )
    if not from_attack and batch.rubbish != (batch.labels is None):
        raise AdvgeomError(
            "Examples need either labels= with their original classes, or rubbish=True if they have none."
        )


def _as_model_inputs(classifier: OpenClassifier, value: Any, name: str, rules: Constraints) -> Tensor:
    """Check that a batch is shaped like the references, and bring it to the CPU."""
    x = as_inputs(value, name, missing=rules.missing).cpu()
    expected = tuple(classifier.sample.shape[1:])
    if x.shape[1:] != expected:
        raise AdvgeomError(
            f"{name} has rows of shape {tuple(x.shape[1:])}, the reference {expected}. "
            "Pass both as the model takes them."
        )
    return x
