"""`Classifier`: a model as the user gives it, with the options that say how to read and attack it."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_inputs, require_count
from advgeom.models.adapters import (
    Decode,
    estimator_classes,
    for_frame,
    is_model,
)
from advgeom.models.borrowing import Model, Tally
from advgeom.models.conditions import Conditions, as_extra_inputs
from advgeom.models.labels import ClassList
from advgeom.models.outputs import Selector
from advgeom.models.readers import Reading


class Classifier:
    """A model with the options that say how to read and attack it. It is accepted wherever a model is.

    Parameters
    ----------
    model
        An `nn.Module` or a function that maps a batch to class scores (logits, probabilities,
        log-probabilities, or one logit or probability) or to labels. A function may take and return tensors
        or NumPy arrays. It can also be a fitted scikit-learn-style estimator, whose `predict` decides.
    output
        Where the scores are, if the model returns several values: an index, a key or a function.
    surrogate
        A differentiable model that behaves like `model`. Attacks take their gradients from it (BPDA), while
        `model` still decides what succeeds.
    eot_samples
        For a stochastic model, the passes over which each gradient is averaged (expectation over
        transformation, EOT). The default is 16.
    dropout
        Keep dropout on, for a model that is deployed with Monte Carlo dropout.
    classes
        The model's labels in order, or their number. The default is an estimator's `classes_`. A function
        needs them if its labels are text, or numbers that do not count from 0. Results hold each class's
        index in this list.
    decode
        Turns a batch into the data frame or array that an estimator or a function takes.
    reject
        The class or label with which the model declines to answer. It does not count as being fooled, and is
        never a correct answer.
    multi_label
        Read each score as a label of its own, which is present or not.
    threshold
        For a multi-label model, the score above which a label is present: one number, or one per label. The
        default is 0 for logits and 0.5 for probabilities.

    Raises
    ------
    AdvgeomError
        If `model` or `surrogate` cannot be run, `eot_samples` is no positive whole number, or `classes` does
        not hold two or more different labels.

    Examples
    --------
    >>> import torch
    >>> classifier = Classifier(lambda x: {"scores": x, "features": -x}, output="scores")
    >>> classifier.predict(torch.tensor([[0.2, 0.9], [0.7, 0.1]]))
    tensor([1, 0])
    """

    def __init__(
        self,
        model: Any,
        output: Selector = None,
        surrogate: Model | None = None,
        eot_samples: int | None = None,
        *,
        dropout: bool = False,
        classes: Sequence[Any] | int | None = None,
        decode: Decode | None = None,
        reject: Any = None,
        multi_label: bool = False,
        threshold: Any = None,
    ) -> None:
        if not is_model(model):
            raise AdvgeomError(
                f"The model is a {type(model).__name__}, which cannot be called. Pass an nn.Module, a "
                "function or an estimator; load a state dict into its module first."
            )
        if surrogate is not None and not callable(surrogate):
            raise AdvgeomError(
                f"The surrogate is a {type(surrogate).__name__}, which cannot be called. Pass an nn.Module "
                "or a differentiable function."
            )
        if isinstance(model, Classifier):
            raise AdvgeomError("The model is a Classifier already. Pass its .model, with all the options.")
        if eot_samples is not None:
            require_count("eot_samples", eot_samples)
        if multi_label and (reject is not None or classes is not None):
            raise AdvgeomError("A multi-label model has no classes, and no reject class. Leave them out.")
        if threshold is not None and not multi_label:
            raise AdvgeomError("threshold needs multi_label=True. Or apply the threshold inside the model.")
        self.model = model
        self.output = output
        self.surrogate = None if surrogate is None else unwrapped(surrogate)
        self.eot_samples = eot_samples
        self.dropout = dropout
        self.decode = decode
        self.listed_classes = classes
        self.class_list = None if multi_label else ClassList.of(estimator_classes(model), classes)
        self.reject = reject
        self.multi_label = multi_label
        self.threshold = threshold
        self.tally = Tally()

    def predict(self, x: Any, extra_inputs: Any = None) -> Tensor:
        """Classify inputs by what the model really returns.

        Parameters
        ----------
        x
            A batch of shape (n, ...), or a DataFrame.
        extra_inputs
            The model's further inputs, as for `attack`.

        Returns
        -------
        Tensor
            Each input's class, in a form that `attack` takes as `y`: the model's own label if its labels are
            whole numbers, and otherwise the label's index. It is -1 where a score is NaN, or for a `reject`
            label that is none of the classes. A multi-label model gives a row of booleans for each input. For
            a stochastic model the answer is the commonest in `eot_samples` passes.
        """
        from advgeom.models.classifier.opened import open_classifier  # It builds on this class.

        if hasattr(x, "iloc") and x.ndim == 2:
            model, decode, x = for_frame(self.model, x)
            return self.with_options(model=model, decode=decode or self.decode).predict(x, extra_inputs)
        x = as_inputs(x, missing=True)
        # Held against no labels, a label's margin is positive exactly where the label is present.
        none_present = torch.zeros(len(x), dtype=torch.bool) if self.multi_label else None
        conditions = Conditions(as_extra_inputs(extra_inputs, len(x)), none_present)
        with open_classifier(self, x, conditions=conditions) as opened:
            classifier = opened.at(torch.arange(len(x)))
            if not self.multi_label:
                indices = classifier.predict(x)
                return indices if self.class_list is None else self.class_list.numbered(indices)
            present = [classifier.logits(x)[:, 1:] > 0 for _ in range(classifier.draws)]
            return 2 * torch.stack(present).sum(0) > len(present)

    def __call__(self, x: Tensor) -> Any:
        """Run the model itself, so that a classifier can stand wherever a function is expected."""
        return self.model(x) if callable(self.model) else self.predict(x)

    @property
    def reading(self) -> Reading:
        """The options that say how the model's output is read."""
        return Reading(self.output, self.class_list, self.reject, self.multi_label, self.threshold)

    def with_model(self, model: Model, surrogate: Model | None = None) -> "Classifier":
        """Return a classifier with the same options around another model, and another surrogate if given."""
        return self.with_options(model=model, surrogate=self.surrogate if surrogate is None else surrogate)

    def with_options(self, **changes: Any) -> "Classifier":
        """Return a classifier in which some of the constructor's arguments have other values."""
        kept = {name: getattr(self, name) for name in signature(Classifier).parameters if name != "classes"}
        kept["classes"] = self.listed_classes
        other = Classifier(**kept | changes)
        other.tally = self.tally
        return other


def unwrapped(model: Model) -> Model:
    """Return the user's own module or function, whether or not it is inside a `Classifier`."""
    return model.model if isinstance(model, Classifier) else model


def as_classifier(model: Model, output: Selector = None) -> Classifier:
    """Wrap a model unless it is a `Classifier` already. An `output` that is given replaces its own."""
    if not isinstance(model, Classifier):
        return Classifier(model, output)
    if output is None or output == model.output:
        return model
    return model.with_options(output=output)
