"""A classifier's accuracy on labelled inputs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from advgeom.attacks.result import share
from advgeom.core.results import Result
from advgeom.core.rows import Inputs
from advgeom.models.classifier import OpenClassifier
from advgeom.models.outputs import Scores, decide
from advgeom.report.intervals import Interval, share_interval


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Accuracy(Result):
    """A classifier's answers for some labelled inputs.

    Attributes
    ----------
    labels, predicted
        The true class of each input, and the one from `Classifier.predict`.
    passes
        For a stochastic model, its answers in single passes, as (passes, n). Otherwise None.
    """

    labels: Tensor
    predicted: Tensor
    passes: Tensor | None = None

    @staticmethod
    def measure(
        classifier: OpenClassifier, x: Inputs, labels: Tensor, scores: Scores | None = None
    ) -> "Accuracy":
        """Run an open `classifier` on the inputs `x`, whose true classes are `labels`.

        `scores` are those of a pass that has run already, which only a stochastic model must repeat.
        """
        if classifier.stochastic:
            passes = classifier.answers(x).cpu()
            return Accuracy(labels=labels.cpu(), predicted=passes.mode(0).values, passes=passes)
        return Accuracy(
            labels=labels.cpu(), predicted=decide((scores or classifier.scores(x)).returned).cpu()
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def correct(self) -> Tensor:
        """Whether each input is classified correctly."""
        return self.predicted == self.labels

    @property
    def correct_in_one_pass(self) -> Tensor:
        """Whether each input is classified correctly in the first single pass."""
        return self.correct if self.passes is None else self.passes[0] == self.labels

    @property
    def value(self) -> float:
        """The share of inputs that are classified correctly."""
        return share(self.correct)

    @property
    def single_pass(self) -> Interval | None:
        """A stochastic model's expected accuracy in one pass, with its 95% interval. Otherwise None.

        Passes over one input are not independent, so the interval counts each input as a single trial.
        """
        if self.passes is None:
            return None
        return share_interval(share(self.passes == self.labels) * len(self), len(self))

    @property
    def lowest(self) -> float:
        """`value`, or the expected accuracy in one pass if that is lower. Gates use this."""
        return min(self.value, self.single_pass.value) if self.single_pass else self.value

    def columns(self) -> dict[str, Tensor | list[Any]]:
        return {"label": self.labels, "predicted": self.predicted}

    def summary(self) -> dict[str, Any]:
        """Return the accuracy and the number of inputs, under their names in summary.json."""
        return {
            "test_accuracy": self.value,
            "test_inputs": len(self),
            "single_pass_accuracy": self.single_pass and self.single_pass._asdict(),
        }
