"""A model that another runtime computes, beside a conversion of it to torch."""

import copy
from itertools import chain
from typing import Any

from torch import nn

from advgeom.models.borrowing import owner
from advgeom.models.classifier import OpenClassifier


class Converted(nn.Module):
    """A module whose answers come from another runtime, and whose layers and gradients from a conversion.

    Attributes
    ----------
    uses_runtime
        False in a copy that answers from the conversion too, for a search or a proof. It is never a judge.
    """

    uses_runtime = True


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
