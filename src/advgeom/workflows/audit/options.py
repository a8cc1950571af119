"""What only an audit is given: its goal and extra stages, and the models that help its attacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from advgeom.attacks import Method, Spatial, Standard
from advgeom.core.errors import AdvgeomError
from advgeom.core.storage import PathLike
from advgeom.core.validation import require_count, require_given_counts, require_positive
from advgeom.loading.models import LoadedModel, load_with_notes
from advgeom.manifold.maps import require_umap
from advgeom.models.borrowing import Model
from advgeom.workflows.audit.gates import share_names
from advgeom.workflows.evaluation.methods import Choice
from advgeom.workflows.evaluation.options import ModelOptions
from advgeom.workflows.evaluation.setup import load_classifier

GATED_EFFORT = 0.02  # of the proofs if a threshold needs them, so that any model that can be read gets some
SpatialLimits = Spatial | Sequence[float] | bool | None


def as_spatial(limits: SpatialLimits) -> Spatial | None:
    """Turn the option `spatial` into its attack."""
    if limits is None or isinstance(limits, Spatial):
        return limits
    if isinstance(limits, bool):
        return Spatial() if limits else None
    if isinstance(limits, str) or not isinstance(limits, Sequence) or len(limits) != 2:
        raise AdvgeomError(f"spatial is {limits!r}. Pass (degrees, pixels), such as (30, 3), or a Spatial.")
    return Spatial(limits[0], limits[1])


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """The options of `audit` that `compare` lacks. `standard` holds the budgets and their norm, if any."""

    attacks: Choice
    target: int | str | None
    confidence: float | None
    standard: Standard | None
    rubbish: int | None
    boundary: bool
    layers: str | Sequence[str] | None
    png: bool
    certify: float | None
    spatial: Spatial | None
    corruptions: bool
    maps: bool
    show_training: bool
    fail_under: Mapping[str, float]

    def __post_init__(self) -> None:
        require_given_counts(0, rubbish=self.rubbish)
        if self.certify is not None:
            require_positive("certify", self.certify, or_zero=True)
        if self.target_class is not None:
            require_count('target, if not "random",', self.target_class, 0)
        if not isinstance(self.fail_under, Mapping):
            raise AdvgeomError(f'fail_under is {self.fail_under!r}. Pass a dict, such as {{"l2": 0.5}}.')
        if self.maps:
            require_umap()

    @property
    def given_methods(self) -> list[Method]:
        """The attacks that were passed as methods, and not by name."""
        entries = self.attacks if isinstance(self.attacks, Sequence) else [self.attacks]
        return [entry for entry in entries if isinstance(entry, Method)]

    @property
    def measured_shares(self) -> list[str]:
        """The accuracies that a threshold can name."""
        return share_names(budget=self.standard is not None, spatial=self.spatial is not None)

    @property
    def proof_effort(self) -> float | None:
        """The effort of the proofs, or None for the default."""
        return (
            GATED_EFFORT if self.certify is None and "certified_accuracy" in self.fail_under else self.certify
        )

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
