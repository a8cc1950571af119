"""Bringing a data set's inputs to the layout and the scale that a model takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from torch import Tensor
from torch.nn.functional import cross_entropy

from advgeom.core.errors import AdvgeomError, InputShapeError
from advgeom.core.validation import channels_last
from advgeom.data import Data
from advgeom.data.dataset import as_pixels, with_inputs, with_notes
from advgeom.data.folders import GRAY_NOTE
from advgeom.loading.model_fit import accuracy, clearly_better, draw_sample
from advgeom.models.classifier import Classifier, OpenClassifier
from advgeom.models.preprocessing import gray_to_colour, preparation

Opener = Callable[[Classifier, Tensor], AbstractContextManager[OpenClassifier]]
REPEAT_NOTE = (
    "The images are gray and the model takes colour, so they are repeated as three channels inside the "
    "model. Attacks change the gray image."
)


def match_layout(data: Data, models: Sequence[Classifier], opened: Opener) -> tuple[Data, list[Classifier]]:
    """Find the first layout of the inputs on which all models run, and return those models.

    Moving or adding an axis changes no distance, so it is done to the data. Repeating gray as colour
    would triple what an attack can change, so it is done inside the model that needs it.
    """
    repeated = data.doubts.gray_as_colour
    if repeated:
        data = with_inputs(data, lambda x: x[:, :1].contiguous())
        notes = tuple(note for note in data.notes if note != GRAY_NOTE)
        data = replace(data, notes=notes, doubts=replace(data.doubts, gray_as_colour=False))
    failures = []
    for convert, note in _layouts(data.shape):
        sample = convert(data.x_test[:2])
        try:
            running = [running_on(sample, model, opened, repeated) for model in models]
        except AdvgeomError as error:
            failures.append(error)
            continue
        data = with_notes(with_inputs(data, convert), note) if note else data
        inside = [
            note for model, given in zip(running, models, strict=True) for note in _notes(model, given, data)
        ]
        return with_notes(data, *dict.fromkeys(inside)), running
    if len(data.shape) == 3 and isinstance(failures[0], InputShapeError):
        raise AdvgeomError(f"{failures[0]} --shape sets that for an image folder.") from failures[0]
    raise failures[0]


def _layouts(shape: tuple[int, ...]) -> Iterator[tuple[Callable[[Tensor], Tensor], str | None]]:
    """Yield the conversions to try, each with its note. The first leaves the inputs as they are."""
    yield (lambda x: x), None
    refused = f"The model does not run on inputs of shape {shape}, so"
    if channels_last(shape):
        yield (
            (lambda x: x.permute(0, 3, 1, 2).contiguous()),
            f"{refused} their channels are moved to the front.",
        )
    if len(shape) == 2:
        yield (lambda x: x[:, None]), f"{refused} they are given a channel axis."


def running_on(sample: Tensor, model: Classifier, opened: Opener, repeat_gray: bool = False) -> Classifier:
    """Return the model if it runs on `sample`, or else a wrapper that gives it gray images as colour."""
    candidates = [] if repeat_gray else [model]
    if sample.ndim == 4 and sample.shape[1] == 1:
        candidates.append(_taking_gray(model))
    failures = []
    for candidate in candidates:
        try:
            with opened(candidate, sample):
                return candidate
        except AdvgeomError as error:
            failures.append(error)
    raise failures[0]


def _taking_gray(classifier: Classifier) -> Classifier:
    surrogate = None if classifier.surrogate is None else gray_to_colour(classifier.surrogate)
    return classifier.with_model(gray_to_colour(classifier.model), surrogate)


def _notes(model: Classifier, given: Classifier, data: Data) -> Iterator[str]:
    """Name the changes that are made to the inputs inside a model."""
    prepared = preparation(given.model)
    is_gray = len(data.shape) == 3 and data.shape[0] == 1
    if model is not given or (is_gray and prepared is not None and prepared.channels == 3):
        yield REPEAT_NOTE
    if prepared is not None and prepared.shape is not None and data.shape[1:] != tuple(prepared.shape[1:]):
        yield f"The images are scaled from {data.shape[1:]} to {tuple(prepared.shape[1:])} inside the model."


def match_pixel_scale(data: Data, classifier: OpenClassifier) -> Data:
    """Divide flat uint8 inputs by 255 if the model then scores clearly better.

    Accuracy decides where it can. But a ReLU network is nearly as accurate on inputs that are 255 times
    too large, and shows the mistake only by being sure of its wrong answers. So pixels also win if
    their cross-entropy is under half that of the stored values, and under half that of guessing.
    """
    sample = draw_sample(data)
    inputs = (sample.x, sample.x / 255)
    stored, scaled = (classifier.predict(x) == sample.y for x in inputs)
    if clearly_better(scaled, stored):
        return as_pixels(data, f"the model is then right on {accuracy(scaled)} against {accuracy(stored)}")
    if clearly_better(stored, scaled):
        return data
    stored_loss, scaled_loss = (float(cross_entropy(classifier.logits(x), sample.y)) for x in inputs)
    if 2 * scaled_loss < min(stored_loss, math.log(classifier.classes)):
        return as_pixels(
            data, f"the model's cross-entropy is then {scaled_loss:.3g} against {stored_loss:.3g}"
        )
    return data
