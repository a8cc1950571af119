"""A model that another runtime computes, beside a conversion of it to torch."""

import copy
from itertools import chain
from typing import Any

from torch import nn

from advgeom.models.borrowing import owner
from advgeom.models.classifier import OpenClassifier, unwrapped
from advgeom.models.preprocessing import root


class Imported:
    """A model from another framework's file.

    Attributes
    ----------
    notes
        Whole sentences on how it is run, for the reader of a report.
    image_shape
        The (channels, height, width) that it takes, or None if it takes no images of one size.
    """

    notes: tuple[str, ...] = ()
    image_shape: tuple[int, ...] | None = None


class Converted(Imported, nn.Module):
    """A module whose answers come from another runtime, and whose layers and gradients from a conversion.

    Attributes
    ----------
    uses_runtime
        False in a copy that answers from the conversion too, for a search or a proof. It is never a judge.
    converted
        Whether there is a conversion. Without one, the module has only its answers.
    obstacle
        A clause on why no proof may rest on the conversion, or None.
    """

    uses_runtime = True
    converted = True
    obstacle: str | None = None


def imported(model: Any) -> Imported:
    """Return the imported model inside any wrappers, or for other models one that has nothing to say."""
    inner = unwrapped(model)
    inner = root(inner) if isinstance(inner, nn.Module) else inner
    return inner if isinstance(inner, Imported) else Imported()


def is_converted(model: Any) -> bool:
    """Say whether some part of a model is computed by another runtime, and so cannot be trained."""
    return any(isinstance(part, Converted) and part.uses_runtime for part in owner(model).modules())


def in_torch(classifier: OpenClassifier) -> OpenClassifier:
    """Return a classifier that runs conversions alone and shares their weights, or else this one."""
    model = classifier.model
    if not (isinstance(model, nn.Module) and is_converted(model)):
        return classifier
    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    other = copy.copy(classifier)
    other.model = copy.deepcopy(model, shared)
    for part in other.model.modules():
        if isinstance(part, Converted):
            part.uses_runtime = False
    return other
