"""Bringing a data set to a model: its shape, its numbering of the classes, and the range of valid inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from advgeom import networks
from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import excerpt, mapped
from advgeom.core.validation import Bounds, as_box, as_labels, channels_last
from advgeom.data import Data, Source, stream
from advgeom.data.class_names import align
from advgeom.models.borrowing import Model
from advgeom.models.classifier import open_classifier
from advgeom.models.outputs import Selector
from advgeom.models.preprocessing import Prepared, root

Names = Sequence[str] | str | PathLike[str] | None
AutoBounds = Bounds | Literal["auto"]


def known_shape(model: Model) -> Sequence[int] | None:
    """The shape of one input, if the model comes from a hub or from `train`."""
    shape = model.shape if isinstance(model, Prepared) else None
    return shape or networks.describe(root(model)).get("options", {}).get("shape")


def read_for(model: Model, source: Source, shape: Sequence[int] | None, label: str | None = None) -> Data:
    """The data, with a folder's images framed as `model` expects them."""
    framing = model.framing if isinstance(model, Prepared) else None
    own = known_shape(model)
    return stream(
        source, shape=shape or (own if own and len(own) == 3 else None), label=label, framing=framing
    )


@dataclass(frozen=True)
class Matched:
    """A data set and the models that run on it, in the order in which they were given."""

    data: Data
    models: tuple[Model, ...]


def match_data(
    models: Iterable[Model],
    source: Source,
    *,
    shape: Sequence[int] | None = None,
    label: str | None = None,
    classes: Names = None,
    output: Selector = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Matched:
    """The data as all `models` take it, with their class indices and a name for each of their outputs."""
    notes: list[str] = []
    running: dict[str, Any] = {"output": output, "batch_size": batch_size, "seed": seed}
    models, given = list(models), _names(classes)
    data = read_for(next((model for model in models if known_shape(model)), models[0]), source, shape, label)
    data, forms = _arranged(models[0], data, running), []
    for model in models:
        with open_classifier(model, data.x_test[:2], **running) as net:
            forms.append(align(data, net.classes, given or _own_names(model, net.classes), notes))
            as_labels(forms[-1].y_test, len(data.y_test), net.classes, "y_test")
    if len(set(counts := [len(form.classes) for form in forms])) > 1:
        raise AdvgeomError(
            f"The models have different numbers of classes ({counts}). Compare models of one task."
        )
    if not all(torch.equal(form.y_test, forms[0].y_test) for form in forms):
        raise AdvgeomError("The models number the classes differently. Compare models with the same outputs.")
    return Matched(replace(forms[0], notes=(*data.notes, *notes)), tuple(models))


def settle_bounds(bounds: AutoBounds, data: Data) -> tuple[Bounds, str | None]:
    """Check the data against the bounds. "auto" is (0, 1), or none for features that leave that range.

    Images outside [0, 1] are far more often scaled by mistake than unbounded, so they stay an error.
    """
    note = None
    splits = [excerpt(data.x_test), excerpt(data.x_train)]
    if isinstance(bounds, str) and bounds == "auto":
        low, high = min(float(x.min()) for x in splits), max(float(x.max()) for x in splits)
        bytes_ = (low, high) == (0, 255) and not data.features and not splits[0].frac().any()
        bounds = (0, 1)
        if len(data.shape) < 3 and not bytes_ and (low < 0 or high > 1):
            bounds = None
            note = (
                f"The features range from {low:.4g} to {high:.4g} and are taken to be unbounded; --bounds "
                "limits them. Distances are in the features' own units."
            )
    for x in splits:
        as_box(bounds, x)
    return bounds, note


def _names(classes: Names) -> list[str] | None:
    """From a list, a file with one name per line, or a text with commas."""
    if isinstance(classes, str) and "," in classes:
        return [name.strip() for name in classes.split(",")]
    if isinstance(classes, str | PathLike):
        try:
            lines = Path(classes).read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise AdvgeomError(
                f"The class names cannot be read ({error}). List them with commas, or by line in UTF-8."
            ) from error
        return [line.strip() for line in lines if line.strip()]
    return None if classes is None else list(map(str, classes))


def _own_names(model: Model, count: int) -> Sequence[str] | None:
    names = model.classes if isinstance(model, Prepared) else None
    names = names or networks.describe(root(model)).get("classes")
    return names if names and len(names) == count and list(names) != list(map(str, range(count))) else None


def _arranged(model: Model, data: Data, running: dict[str, Any]) -> Data:
    """The data as it is if the model runs on it, and otherwise in the first image layout on which it does."""
    sample, failures = data.x_test[:2], []
    for change in _layouts(data.shape):
        try:
            with open_classifier(model, change(sample), **running):
                return replace(data, x_train=mapped(data.x_train, change), x_test=mapped(data.x_test, change))
        except AdvgeomError as error:
            failures.append(error)
    if len(data.shape) == 3 and "fails on inputs" in str(failures[0]):
        raise AdvgeomError(f"{failures[0]} --shape sets that for an image folder.") from failures[0]
    raise failures[0]


def _layouts(shape: tuple[int, ...]) -> Iterator[Callable[[Tensor], Tensor]]:
    yield lambda x: x
    if channels_last(shape):
        yield lambda x: x.permute(0, 3, 1, 2).contiguous()
    if len(shape) == 2:
        yield lambda x: x[:, None]
    if len(shape) == 3 and shape[0] == 1:
        yield lambda x: x.repeat(1, 3, 1, 1)
