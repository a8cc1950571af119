"""Reading a model whose goal is no change of class: a multi-label model, or one with a user's margin.

Each such goal is a set of margins m_1, ..., m_k, of which any one must become positive. That is an ordinary
attack on a classifier with the logits (0, m_1, ..., m_k) and the label 0, so every method works unchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_tensor
from advgeom.models.borrowing import Model
from advgeom.models.conditions import Conditions
from advgeom.models.outputs import OutputReader, Scores, Selector, beside, follow, tensor_of

MOST_LABELS_IN_SETS = 10  # whose 1,024 sets are about as many classes as ImageNet has


class PerLabelReader(OutputReader):
    """Reads each score of a multi-label model as a single score is read: as a logit or a probability."""

    multi_label = True

    def __init__(self, model: Model, sample: Tensor, selector: Selector, threshold: Any) -> None:
        super().__init__(model, sample, selector)
        if threshold is not None and not self.has_scores:
            raise AdvgeomError(
                "threshold needs scores, but the model returns labels. Pass its scores instead."
            )
        threshold = (0.5 if self.probabilities else 0.0) if threshold is None else threshold
        self.threshold = as_tensor(threshold, "threshold").cpu().double()
        low, high = (0, 1) if self.probabilities else (-torch.inf, torch.inf)
        valid = (low < self.threshold) & (self.threshold < high)
        if self.threshold.shape not in ((), (self.width,)) or not valid.all():
            raise AdvgeomError(
                f"threshold is {threshold!r}, but must be one number or {self.width}, between {low} and "
                f"{high} as the model's scores are."
            )

    def leads(self, model: Model, x: Tensor) -> Tensor:
        """Return how far each label's logit is above its threshold.

        The sign always follows the score that the model returned, so a tie is just below zero.
        """
        returned, logits = self.read_columns(model, x)
        threshold = self.threshold.to(returned.dtype).to(returned.device)
        leads = logits - (threshold.logit() if self.probabilities else threshold)
        sign = 2 * (returned > threshold).to(leads) - 1
        return leads.where((sign * leads > 0) | leads.isnan(), sign * torch.finfo(leads.dtype).tiny)


@dataclass(frozen=True)
class MarginReader:
    """Turns the margins of some inputs into the `Scores` of a classifier that is right in class 0.

    Attributes
    ----------
    conditions
        Those of the inputs in the next batch.
    per_label
        The reader of a multi-label model, or None if the user's function gives the margins.
    selector
        The part of the output that the user's function gets.
    classes
        One more than there are margins.
    """

    conditions: Conditions
    per_label: PerLabelReader | None
    selector: Selector
    classes: int = 2
    precision: float = torch.finfo(torch.float32).eps
    has_scores: bool = True
    probabilities = open_ended = False

    def measured(self, model: Model, sample: Tensor) -> Self:
        """Return this reader with the number and the precision of the margins."""
        margins = self._margins(model, sample)
        if self.per_label is not None:
            precision, has_scores = self.per_label.precision, self.per_label.has_scores
        else:
            has_scores = margins.is_floating_point()
            precision = torch.finfo(margins.dtype).eps if has_scores else self.precision
        return replace(self, classes=1 + margins.shape[1], precision=precision, has_scores=has_scores)

    def __call__(self, model: Model, x: Tensor) -> Scores:
        margins = self._margins(model, x)
        margins = margins.to(x.device, torch.promote_types(margins.dtype, torch.float32))
        logits = torch.nn.functional.pad(margins, (1, 0))
        if logits.shape[1] != self.classes:
            raise AdvgeomError(
                f"For {len(x)} inputs, margin returns {margins.shape[1]} values each, but for another batch "
                f"{self.classes - 1}. Check that the output and y have the same shape, or they broadcast."
            )
        return Scores(logits, logits)

    def require_consistent(self, scores: Scores) -> None:
        """Do nothing, since any margin has a meaning."""

    def _margins(self, model: Model, x: Tensor) -> Tensor:
        y, chosen = self.conditions.y, self.conditions.chosen
        if self.per_label is None:
            return self._users_margins(beside(tensor_of(follow(model(x), self.selector)), x), len(x))
        leads = self.per_label.leads(model, x)
        assert y is not None
        if y.shape[1:] not in ((), leads.shape[1:]):
            raise AdvgeomError(
                f"y has {y.shape[1]} labels per input, and the model {leads.shape[1]}. Pass one for each."
            )
        margins = (-leads).where(y.view(len(x), -1), leads)
        return margins if chosen is None else margins.gather(1, chosen[:, None])

    def _users_margins(self, output: Any, n: int) -> Tensor:
        assert self.conditions.margin is not None
        margins = tensor_of(self.conditions.margin(output, self.conditions.y))
        if not isinstance(margins, Tensor) or (margins.shape[:1] != (n,) and n > 1):
            got = f"shape {tuple(margins.shape)}" if isinstance(margins, Tensor) else type(margins).__name__
            raise AdvgeomError(
                f"For {n} inputs, margin returns {got}. Return a tensor with one value or one row per input."
            )
        return (2 * margins.long() - 1 if margins.dtype == torch.bool else margins).reshape(n, -1)


class LabelSetReader:
    """Reads a multi-label model as a classifier with a class for each set of labels.

    Bit j of a class says whether label j is present. A set's logit is the sum of its labels' logits, so
    the softmax is the product of their probabilities, and the class changes exactly when a label flips.
    """

    probabilities = open_ended = False

    def __init__(self, per_label: PerLabelReader) -> None:
        _require_few_labels(per_label.width)
        self.per_label = per_label
        self.classes = 1 << per_label.width
        self.precision = per_label.precision
        self.has_scores = per_label.has_scores

    def __call__(self, model: Model, x: Tensor) -> Scores:
        leads = self.per_label.leads(model, x)
        places = torch.arange(leads.shape[1], device=leads.device)
        members = (torch.arange(self.classes, device=leads.device)[:, None] >> places) & 1
        classes = ((leads > 0).long() << places).sum(1).masked_fill(leads.isnan().any(1), -1)
        return Scores(classes, leads @ members.T.to(leads))

    def require_consistent(self, scores: Scores) -> None:
        """Do nothing, since each label has a stated threshold."""


def as_label_matrix(y: Any, name: str = "y") -> Tensor:
    """Check that `y` has a row of zeros and ones for each input, and return it as booleans."""
    matrix = as_tensor(y, name)
    if matrix.ndim != 2 or not ((matrix == 0) | (matrix == 1)).all():
        raise AdvgeomError(
            f"{name} has shape {tuple(matrix.shape)}, but for a multi-label model must be (inputs, labels), "
            "with 1 where a label is present and 0 elsewhere."
        )
    return matrix.bool()


def label_set_indices(y: Any, name: str = "y") -> Tensor:
    """Number each row of labels as `LabelSetReader` does."""
    matrix = as_label_matrix(y, name)
    _require_few_labels(matrix.shape[1])
    return (matrix.long() << torch.arange(matrix.shape[1], device=matrix.device)).sum(1)


def label_set_names(labels: Sequence[str]) -> tuple[str, ...]:
    """Name every set of these labels, in the order of `LabelSetReader`'s classes."""
    _require_few_labels(len(labels))
    members = (np.arange(1 << len(labels))[:, None] >> np.arange(len(labels))) & 1
    return tuple(" + ".join(np.compress(row, list(labels))) or "no label" for row in members)


def _require_few_labels(count: int) -> None:
    if count > MOST_LABELS_IN_SETS:
        raise AdvgeomError(
            f"There are {count} labels, but only advgeom.attack takes more than {MOST_LABELS_IN_SETS}. "
            "Use that, or select some labels, as with output=lambda z: z[:, :5]."
        )
