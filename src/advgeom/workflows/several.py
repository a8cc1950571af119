"""Loading several models under distinct names, for the workflows that compare them."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

from advgeom.core.errors import AdvgeomError
from advgeom.core.storage import PathLike
from advgeom.loading.models import LoadedModel, model_name
from advgeom.models.classifier import unwrapped
from advgeom.models.preprocessing import root

Several = Mapping[str, Any] | Sequence[Any]


def listed(models: Several) -> list[Any]:
    """Return the models without their names."""
    return list(models.values() if isinstance(models, Mapping) else models)


def distinct_names(models: Several, *defaults: list[str]) -> list[str]:
    """Name the models by their keys, or else by the first of the `defaults` that tells them apart."""
    choices = [list(map(str, models))] if isinstance(models, Mapping) else defaults
    numbered = [f"{name} ({place})" for place, name in enumerate(choices[0], 1)]
    return next(names for names in (*choices, numbered) if len(set(names)) == len(names))


def load_several(
    models: Several,
    weights: PathLike | Sequence[PathLike | None] | None,
    load: Callable[[Any, PathLike | None], LoadedModel],
) -> dict[str, LoadedModel]:
    """Call `load` on each model and its file of weights, and return the results by name."""
    if not models:
        raise AdvgeomError("There are no models. Pass some in a list, or in a dict by name.")
    files = weights or [None] * len(models)
    if isinstance(files, str | os.PathLike) or len(files) != len(models):
        raise AdvgeomError(f"Give weights for each of the {len(models)} models, in their order, or for none.")
    sources = list(zip(listed(models), files, strict=True))
    names = distinct_names(models, [model_name(file or model) for model, file in sources])
    loaded = [load(model, file) for model, file in sources]
    for (first, first_file), (second, second_file) in combinations(zip(loaded, files, strict=True), 2):
        if (first_file or second_file) and root(unwrapped(first.model)) is root(unwrapped(second.model)):
            raise AdvgeomError(
                "Two sets of weights went into one module. Name a function that builds a new model."
            )
    return dict(zip(names, loaded, strict=True))
