"""Reading the classes of a model that answers with labels: an estimator, or a function without scores."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.models.adapters import Prediction
from advgeom.models.borrowing import Model
from advgeom.models.outputs import WILD_FACTORS, Scores, Selector, follow, log_probabilities

# Where an estimator's label is not the class of its highest score, its logit leads by at most this. That is
# well above any margin tolerance, and too little to hide which way the scores lean.
OVERRULED_LEAD = 0.01
MOST_CLASSES = 1 << 16  # a label beyond this is a code, and no index


class UnknownLabelError(AdvgeomError):
    """A label is not in the list of the model's classes, or there is no such list."""


class ClassList:
    """A model's labels in order. A class's index is its place here.

    Labels are matched by their text, so that 7, 7.0 and "7" are one class. A list that is not `complete`
    comes from the data, and the model may know further labels. They all get the index after the last.
    """

    def __init__(self, labels: Sequence[Any], *, complete: bool = True) -> None:
        self.labels = list(labels)
        self.complete = complete
        self.places = {label_text(label): index for index, label in enumerate(self.labels)}
        if len(self.places) < max(2 if complete else 1, len(self.labels)):
            raise AdvgeomError(f"The classes are {self}, but must be two or more different labels.")

    @staticmethod
    def of(own: Sequence[Any] | None, given: "Sequence[Any] | int | ClassList | None") -> "ClassList | None":
        """Settle the list from an estimator's own classes and the user's, of which either may be None."""
        if isinstance(given, ClassList):
            return given
        if given is None:
            return None if own is None else ClassList(own)
        if not isinstance(given, int) and np.ndim(given) != 1:
            raise AdvgeomError(f"classes is {given!r}. Pass a list of the model's labels, or their number.")
        listed = ClassList(range(given) if isinstance(given, int) else np.asarray(given, object).tolist())
        if own is not None and list(listed.places) != list(ClassList(own).places):
            raise AdvgeomError(f"The estimator has its own classes, {ClassList(own)}. Leave out classes.")
        return listed

    def __str__(self) -> str:
        return ", ".join(map(repr, self.labels[:10])) + (", ..." if len(self.labels) > 10 else "")

    def indices(self, values: Any, source: str, *, answers: bool = False) -> Tensor:
        """Look labels up. Whole numbers that are not all among the labels are taken to be indices already."""
        values = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
        distinct, inverse = np.unique(values.astype(str) if values.dtype == object else values, False, True)
        texts = [label_text(value) for value in distinct.tolist()]
        unknown = [text for text in texts if text not in self.places]
        if not unknown or (answers and not self.complete):
            places = [self.places.get(text, len(self.labels)) for text in texts]
        elif values.dtype.kind in "biuf" and all(value in range(len(self.labels)) for value in distinct):
            places = distinct.tolist()
        else:
            raise UnknownLabelError(
                f"{source} holds the label {unknown[0]!r}, but the model's classes are {self}. Correct the "
                "label, or list all classes with Classifier(model, classes=[...]) or --classes."
            )
        return torch.tensor(places, dtype=torch.int64)[torch.from_numpy(inverse.reshape(values.shape))]

    def numbered(self, indices: Tensor) -> Tensor:
        """Turn indices into labels, if all labels are whole numbers. A negative index stays as it is."""
        if not self.complete or not all(text.removeprefix("-").isdecimal() for text in self.places):
            return indices
        numbers = indices.new_tensor([int(text) for text in self.places])
        return numbers[indices].where(indices >= 0, indices)


def label_text(label: Any) -> str:
    """Write a label as text, and a whole number without a fraction."""
    return str(int(label)) if isinstance(label, float) and label.is_integer() else str(label)


def names_among(*labels: Any) -> list[Any] | None:
    """Return the distinct labels in some arrays if they are text or some are negative, and so no indices."""
    values = np.concatenate(
        [np.ravel(y.detach().cpu().float() if isinstance(y, Tensor) else y) for y in labels]
    )
    if values.dtype.kind in "OU":
        return list(np.unique(values.astype(str)).tolist())
    if values.dtype.kind in "if" and (values < 0).any():
        return [label_text(value) for value in np.unique(values).tolist()]
    return None


class LabelReader:
    """Turns labels, and an estimator's scores if it has any, into `Scores`.

    A few inputs do not show how many classes a function has. Without a list of them, `classes` is therefore
    only a lower bound, and the logits have one further column that stands for every class beyond it.

    Attributes
    ----------
    classes
        The number of classes, or the lower bound.
    open_ended
        Whether it is a lower bound.
    reject
        The text of a label for "no answer" that is none of the classes, or None. It is read as -1.
    has_scores
        Whether the logits come from scores. Otherwise they are 1 for the label and 0 elsewhere.
    """

    precision = torch.finfo(torch.float32).eps

    def __init__(self, output: Any, n: int, selector: Selector, known: ClassList | None, reject: Any) -> None:
        is_class = label_text(reject) in known.places if known else _is_index(reject)
        self.reject = None if reject is None or is_class else label_text(reject)
        self.selector = selector
        self.has_scores = isinstance(output, Prediction)
        self.probabilities = self.has_scores and output.probabilities
        self.known = known
        self.may_be_probability = known is None and not self.has_scores
        self.open_ended = not (known.complete if known else self.has_scores)
        if known is not None:
            self.classes = len(known.labels)
        elif self.has_scores:
            self.classes = max(2, np.size(output.scores) // n)
        else:
            self.classes = 2
            self.include(self._indices(output, n))

    def include(self, classes: Tensor) -> None:
        """Raise the lower bound on the number of classes, so that each of these has its own logit."""
        if self.open_ended and self.known is None and len(classes) and int(classes.max()) < MOST_CLASSES:
            self.classes = max(self.classes, int(classes.max()) + 1)

    def close(self, classes: int) -> None:
        """Take the number of classes from a surrogate, unless more have been seen."""
        if self.open_ended and classes >= self.classes:
            self.classes, self.open_ended = classes, False

    def __call__(self, model: Model, x: Tensor) -> Scores:
        output = model(x)
        labels = self._indices(output, len(x)).to(x.device)
        width = self.classes + self.open_ended
        chosen = labels.clamp_max(width - 1)[:, None] == torch.arange(width, device=x.device)
        if not isinstance(output, Prediction):
            return Scores(labels, chosen.float())
        logits = _overruled(self._logits(output, len(x)).to(x.device), chosen)
        return Scores(labels, logits * chosen.any(1, keepdim=True))

    def require_consistent(self, scores: Scores) -> None:
        """Do nothing, since labels are checked as they are read."""

    def _indices(self, output: Any, n: int) -> Tensor:
        labels = _labels_in(output, n, self.selector, round_probabilities=self.may_be_probability)
        if labels is None:
            raise AdvgeomError(
                f"The model returned one label per input at first, but does not for these {n} inputs. If it "
                "gives a score, return two columns, as with output=lambda z: torch.stack([0 * z, z], 1)."
            )
        if self.reject is None:
            return self._class_indices(labels)
        answered = np.array([label_text(label) != self.reject for label in labels.tolist()])
        indices = torch.full((n,), -1)
        if answered.any():
            indices[answered] = self._class_indices(labels[answered])
        return indices

    def _class_indices(self, labels: np.ndarray) -> Tensor:
        if self.known is not None:
            return self._listed(labels, self.known)
        if labels.dtype.kind not in "biuf" or labels.min() < 0 or labels.max() >= MOST_CLASSES:
            odd = np.sort(labels)[0]
            raise UnknownLabelError(
                f"The model returns labels such as {odd}, which are not indices from 0. List its classes "
                "with Classifier(model, classes=[...]) or --classes."
            )
        return torch.from_numpy(labels.astype(np.int64))

    @staticmethod
    def _listed(labels: np.ndarray, known: ClassList) -> Tensor:
        """Look labels up in one way for every batch: as indices only if the classes are not numbers."""
        if labels.dtype.kind != "U" and all(text.lstrip("-").isdecimal() for text in known.places):
            labels = labels.astype(np.int64).astype(str)
        return known.indices(labels, "The model's answer", answers=True)

    def _logits(self, output: Prediction, n: int) -> Tensor:
        scores = torch.tensor(np.asarray(output.scores, dtype=np.float64)).reshape(n, -1)
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores if output.probabilities else 0 * scores, scores], 1)
        if scores.shape[1] != self.classes:  # One-against-one scores have a column for each pair.
            return torch.zeros(n, self.classes + self.open_ended)
        logits = (log_probabilities(scores.float()) if output.probabilities else scores.float()).nan_to_num(0)
        return torch.cat([logits, logits.amin(1, keepdim=True)], 1) if self.open_ended else logits


def answers_with_labels(
    model: Model, sample: Tensor, output: Any, selector: Selector, known: ClassList | None
) -> bool:
    """Say whether a model's output for the sample holds labels, and not scores.

    One floating-point number per input is usually a score. It is a label if it is one of the known classes,
    or else if it is a whole number on wild inputs too, and never negative. Zeros and ones in a tensor count
    as a saturated probability, which keeps its gradient. In an array they are labels, since a 2 may follow.
    """
    labels = _labels_in(output, len(sample), selector)
    if labels is None or labels.dtype.kind != "f" or isinstance(output, Prediction):
        return labels is not None
    if known is not None:
        listed = all(label_text(label) in known.places for label in labels.tolist())
        return listed and list(known.places) != ["0", "1"]  # As a probability, 0 or 1 is read correctly.
    seen: list[Any] = [labels]
    for factor in WILD_FACTORS:
        with suppress(Exception):  # the model may refuse inputs outside its range
            seen.append(_labels_in(model(sample * factor), len(sample), selector))
    if not all(part is not None and part.min() >= 0 for part in seen):
        return False
    return max(map(np.max, seen)) > 1 or not isinstance(follow(output, selector), Tensor)


def _is_index(label: Any) -> bool:
    return label_text(label).isdecimal()


def _labels_in(
    output: Any, n: int, selector: Selector, *, round_probabilities: bool = False
) -> np.ndarray | None:
    """Return the output as n labels, or None unless it holds one text or whole number per input."""
    output = output.labels if isinstance(output, Prediction) else follow(output, selector)
    if isinstance(output, Tensor):
        if output.numel() != n:
            return None
        output = output.detach().cpu()
        output = output.double() if output.is_floating_point() else output
    try:
        labels = np.asarray(output)
        labels = np.array(labels.tolist()) if labels.dtype == object else labels
    except (ValueError, TypeError, RuntimeError):  # It is a tuple or dict of parts.
        return None
    if labels.size != n or labels.shape[:1] not in ((n,), ()) or labels.dtype.kind not in "biufU":
        return None
    if round_probabilities and labels.dtype.kind == "f":  # The zeros and ones were a probability after all.
        labels = np.where((labels > 0) & (labels < 1), labels > 0.5, labels)
    whole = labels.dtype.kind != "f" or (np.isfinite(labels) & (labels == labels.round())).all()
    return labels.reshape(n) if whole else None


def _overruled(logits: Tensor, chosen: Tensor) -> Tensor:
    """Raise the logit of each row's label to the top, where the scores favour another class.

    That happens under a tuned threshold, or where an SVM's probabilities disagree with its votes. The lead
    shrinks as the scores turn further against the label, so the margin still shows a search the way.
    """
    strongest = logits.masked_fill(chosen, -torch.inf).amax(1, keepdim=True)
    deficit = strongest - logits
    return (strongest + OVERRULED_LEAD / (1 + deficit)).where(chosen & (deficit >= 0), logits)
