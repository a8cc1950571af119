"""Temperature scaling and the expected calibration error (Guo et al. 2017)."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.core.rows import Inputs, Rows
from advgeom.core.validation import as_inputs, require_count, warn_near_chance
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier, class_indices, open_classifier
from advgeom.models.outputs import Selector

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BINS = 15  # of the reliability diagram, as in Guo et al.
HOTTEST = 1e4  # the temperature stays between this and its inverse
BISECTIONS = 30  # of the temperature's logarithm, which leave eight correct digits


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Calibration(Result):
    """A temperature to divide the logits by, and the reliability diagram without and with it.

    The tensors have shape (2, bins): before, then after. Bins are (low, high] and of equal width.

    Attributes
    ----------
    temperature
        The fitted temperature, or 1 if that would have raised the calibration error.
    counts
        The inputs in each bin.
    confidence, accuracy
        Their mean confidence and accuracy, or NaN in an empty bin.
    declined
        A fitted temperature that was not applied because it raised the error, or else None.
    """

    temperature: float
    counts: Tensor
    confidence: Tensor
    accuracy: Tensor
    declined: float | None = None

    @property
    def notes(self) -> list[str]:
        """A sentence for a report if the fitted temperature was not applied."""
        if self.declined is None:
            return []
        return [
            f"Temperature scaling (by {self.declined:.3g}) would have raised the calibration error, so "
            "confidences are the model's own."
        ]

    @property
    def error_before(self) -> float:
        """The expected calibration error: the mean over inputs of their bin's |accuracy - confidence|."""
        return self._error(0)

    @property
    def error_after(self) -> float:
        """The expected calibration error with `temperature` applied."""
        return self._error(1)

    def _error(self, stage: int) -> float:
        return float(
            ((self.accuracy - self.confidence).abs() * self.counts)[stage].nansum() / self.counts[0].sum()
        )

    def plot(self, **options: Any) -> "Figure":
        """Draw the reliability diagram."""
        from advgeom.attacks.diagnostics.figures import plot_calibration

        return plot_calibration(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        bins = self.counts.shape[1]
        return {
            "stage": ["before"] * bins + ["after"] * bins,
            "high": [(i + 1) / bins for i in range(bins)] * 2,
            "count": self.counts.flatten(),
            "confidence": self.confidence.flatten(),
            "accuracy": self.accuracy.flatten(),
        }

    def summary(self) -> dict[str, Any]:
        """Return the temperature and both errors."""
        return {
            "temperature": self.temperature,
            "error_before": self.error_before,
            "error_after": self.error_after,
        }


def calibrate(
    model: Model,
    x: Any,
    y: Any,
    *,
    test: tuple[Any, Any] | None = None,
    bins: int = BINS,
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Calibration:
    """Fit a temperature on held-out data, for use in `attack` with a confidence (Guo et al. 2017).

    The temperature T minimises the cross-entropy of softmax(logits / T). With no mistake in the data the
    best one would be 0, so the labels are then trusted to (n + 1) / (n + 2) only. If T raises the expected
    calibration error, the model keeps its own temperature of 1.

    Parameters
    ----------
    model, batch_size, seed, output
        As in `attack`.
    x, y
        Held-out inputs and their classes.
    test
        Other inputs and classes on which the errors and the diagram are measured, in place of `x` and `y`.
    bins
        The bins of the reliability diagram.

    Returns
    -------
    Calibration
        The temperature, with the errors before and after.

    Raises
    ------
    AdvgeomError
        If there are no inputs, a label is invalid, or the model returns NaN, infinite or no scores.

    Examples
    --------
    >>> import torch, advgeom as ag
    >>> x, y = torch.tensor([[4.0, 0.0]]).repeat(4, 1), torch.tensor([0, 0, 0, 1])
    >>> round(ag.calibrate(lambda v: v, x, y).temperature, 2)  # 4 / log(3)
    3.64
    """
    require_count("bins", bins)
    x = x if isinstance(x, Rows) else as_inputs(x, missing=True)
    with open_classifier(model, x[:4], output=output, batch_size=batch_size, seed=seed) as classifier:
        logits, labels = _logits_and_labels(classifier, x, class_indices(model, y))
        warn_near_chance(logits.argmax(1), labels, classifier.classes)
        if test is not None:
            test = _logits_and_labels(
                classifier, as_inputs(test[0], missing=True), class_indices(model, test[1])
            )
    return calibrate_logits(logits, labels, test=test, bins=bins, seed=seed)


def calibrate_logits(
    logits: Tensor, labels: Tensor, *, test: tuple[Tensor, Tensor] | None = None, bins: int = BINS, seed: int
) -> Calibration:
    """Run `calibrate` on logits that are at hand. They come from `checked_logits`."""
    temperature = _fit(logits, labels)
    settings = {"bins": bins, "fitted_on": len(logits), "tested_apart": test is not None, "seed": seed}
    logits, labels = test or (logits, labels)
    fitted = _measured(logits, labels, temperature, bins)
    if fitted.error_after > fitted.error_before:
        fitted = replace(_measured(logits, labels, 1.0, bins), declined=temperature)
    return replace(fitted, settings=settings)


def _measured(logits: Tensor, labels: Tensor, temperature: float, bins: int) -> Calibration:
    right = (logits.argmax(1) == labels).double()
    confidence = torch.stack([(logits / t).softmax(1).amax(1) for t in (1, temperature)])
    counts, mean_confidence, accuracy = reliability(confidence, right.expand(2, -1), bins)
    return Calibration(temperature=temperature, counts=counts, confidence=mean_confidence, accuracy=accuracy)


def reliability(confidence: Tensor, right: Tensor, bins: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each bin's count, mean confidence and accuracy, along the last axis."""
    index = torch.bucketize(confidence, torch.arange(1, bins, dtype=confidence.dtype) / bins)
    empty = confidence.new_zeros(*confidence.shape[:-1], bins)
    counts, *sums = (
        empty.scatter_add(-1, index, v) for v in (torch.ones_like(confidence), confidence, right)
    )
    return counts.long(), sums[0] / counts, sums[1] / counts


def _logits_and_labels(classifier: OpenClassifier, x: Inputs, y: Any) -> tuple[Tensor, Tensor]:
    if classifier.access == "labels":
        raise AdvgeomError(
            "The model gives only labels, so it has no confidence to calibrate. Pass its scores."
        )
    logits = checked_logits(classifier.logits(x), x)
    return logits, classifier.as_labels(y, len(logits)).cpu()


def checked_logits(logits: Tensor, x: Inputs) -> Tensor:
    """Return the logits of the inputs `x` in the form for a fit, or say why there can be none."""
    if not len(logits):
        raise AdvgeomError("There are no inputs to calibrate on. Pass some held-out data.")
    if not bool(logits.amax(1).isfinite().all()):
        if isinstance(x, Tensor):
            as_inputs(x)  # If missing values are the cause, this names the first of their rows.
        raise AdvgeomError(
            "The model returns NaN or infinite scores for some inputs. Fix the model or drop them."
        )
    return logits.cpu().double()


def _fit(logits: Tensor, labels: Tensor) -> float:
    """The cross-entropy is convex in 1 / temperature, so bisect on the sign of its slope."""
    finite = logits.nan_to_num(neginf=0)  # a masked class has probability 0 at any temperature
    wanted = finite.gather(1, labels[:, None]).mean()
    if bool((logits.argmax(1) == labels).all()):
        wanted = wanted.lerp(finite.gather(1, logits.topk(2).indices[:, 1:]).mean(), 1 / (len(labels) + 2))
    low, high = -math.log(HOTTEST), math.log(HOTTEST)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        too_sure = ((logits / math.exp(middle)).softmax(1) * finite).sum(1).mean() > wanted
        low, high = (middle, high) if too_sure else (low, middle)
    return math.exp((low + high) / 2)
