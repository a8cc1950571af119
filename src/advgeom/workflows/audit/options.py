"""What only an audit is given: its goal and extra stages, and the models that help its attacks."""

from collections.abc import Sequence
from dataclasses import dataclass

from advgeom.attacks import Standard
from advgeom.core.storage import PathLike
from advgeom.core.validation import require_count, require_given_counts, require_positive
from advgeom.loading.models import LoadedModel, load_with_notes
from advgeom.models.borrowing import Model
from advgeom.workflows.evaluation.methods import Choice
from advgeom.workflows.evaluation.options import ModelOptions
from advgeom.workflows.evaluation.setup import load_classifier


@dataclass(frozen=True)
class AuditOptions:
    """The options of `audit` that `compare` lacks. `standard` is the attack within the budget, if any."""

    attacks: Choice
    target: int | str | None
    confidence: float | None
    standard: Standard | None
    rubbish: int | None
    layers: str | Sequence[str] | None
    png: bool
    certify: float | None

    def __post_init__(self) -> None:
        require_given_counts(0, rubbish=self.rubbish)
        if self.certify is not None:
            require_positive("certify", self.certify, or_zero=True)
        if self.target_class is not None:
            require_count('target, if not "random",', self.target_class, 0)

    @property
    def target_class(self) -> int | str | None:
        """The one class that every attack aims at, or None if there is no such class."""
        return None if isinstance(self.target, str) and self.target == "random" else self.target


@dataclass(frozen=True)
class AuditModels:
    """The audited classifier, which holds any surrogate, and its twin. `notes` say how all were loaded."""

    audited: LoadedModel
    twin: Model | None
    notes: list[str]

    @staticmethod
    def load(
        model: Model | PathLike,
        weights: PathLike | None,
        surrogate: Model | PathLike | None,
        twin: Model | PathLike | None,
        options: ModelOptions,
    ) -> "AuditModels":
        """Load the models, each with the run's normalisation."""
        helpers = {
            role: load_with_notes(given, mean=options.mean, std=options.std)
            for role, given in (("Surrogate", surrogate), ("Twin", twin))
            if given is not None
        }
        models = {role: loaded.model for role, loaded in helpers.items()}
        audited = load_classifier(model, options, weights, models.get("Surrogate"))
        helper_notes = [f"{role}: {note}" for role, loaded in helpers.items() for note in loaded.notes]
        return AuditModels(audited, models.get("Twin"), [*audited.notes, *helper_notes])
