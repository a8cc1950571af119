"""What an audit settles before it attacks, so that bad options are refused before any long work."""

import math
import warnings
from dataclasses import replace

from torch import Tensor

from advgeom.attacks import Method
from advgeom.core.errors import AdvgeomError, NearChanceWarning
from advgeom.core.validation import near_chance
from advgeom.loading.data_matching import match_twin
from advgeom.models.borrowing import Model
from advgeom.models.devices import placed
from advgeom.workflows.audit import gates
from advgeom.workflows.audit.options import AuditOptions
from advgeom.workflows.audit.png import png_levels
from advgeom.workflows.evaluation.accuracy import Accuracy
from advgeom.workflows.evaluation.setup import Setup


def checked_methods(setup: Setup, options: AuditOptions) -> dict[str, Method]:
    """Choose the attacks, and refuse what this model or data cannot give before any long work."""
    (classifier,) = setup.classifiers
    catalogue = setup.catalogue(classifier)
    methods = catalogue.choose(options.attacks)
    if options.standard is not None:
        setup.rules.require_named_units("The budget")
        catalogue.within_budget(options.standard.budgets, options.standard.norm)
    for method in options.given_methods:
        if method.limit < math.inf:
            setup.rules.require_named_units(f"The budget of {type(method).__name__}")
    gates.require_measured(options.fail_under, options.measured_shares, methods, setup.rules)
    if options.confidence is not None and not classifier.read.has_scores:
        raise AdvgeomError("The model returns only labels, so it has no confidence. Leave out --confidence.")
    return methods


def on_png_levels(setup: Setup) -> Setup:
    """Put the attacks on the levels that a PNG file stores."""
    options = setup.attack_options
    levels = png_levels(setup.data.shape, options.bounds, options.levels)
    return replace(setup, attack_options=replace(options, levels=levels))


def placed_twin(twin: Model | None, setup: Setup) -> Model | None:
    """Make a twin take the same inputs as the audited model, on the same device."""
    if twin is None:
        return None
    return placed(match_twin(twin, setup.data), setup.model_options.device, setup.data.x_test[:2])


def warn_if_near_chance(accuracy: Accuracy, classes: int) -> list[str]:
    """Warn at once if the model and the data seem not to match, and return the same words as a note."""
    message = near_chance(accuracy.predicted, accuracy.labels, classes)
    if message is None:
        return []
    warnings.warn(message, NearChanceWarning, stacklevel=5)
    return [message]


def attackable(accuracy: Accuracy, setup: Setup, options: AuditOptions) -> Tensor:
    """Mark the sampled inputs that are classified correctly and are not of the target class."""
    attacked = accuracy.correct[: len(setup.labels)]
    if options.target_class is not None:
        attacked &= setup.labels != options.target_class
    if not attacked.any():
        outside = "" if options.target_class is None else " and outside the target class"
        raise AdvgeomError(
            f"None of the {len(attacked)} inputs is classified correctly{outside}, so there is nothing to "
            "attack. Check the weights, the inputs' scale and the labels' numbering, or raise --samples."
        )
    return attacked
