"""A classifier that is borrowed and ready to run, with its output form and classes worked out."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import Inputs
from advgeom.core.seeding import seeded
from advgeom.core.validation import as_labels, require_count
from advgeom.models.adapters import (
    Adapter,
    Trial,
    adapt,
    without_scores,
)
from advgeom.models.borrowing import Loan, Model, borrowed, placement
from advgeom.models.classifier.given import Classifier, as_classifier
from advgeom.models.conditions import Conditions
from advgeom.models.fingerprint import PROBE_INPUTS, fingerprint_model
from advgeom.models.labels import LabelReader
from advgeom.models.margins import MarginReader
from advgeom.models.open_model import USUAL_BATCH, OpenModel, differentiate, first_rows
from advgeom.models.outputs import Scores, Selector, decide
from advgeom.models.probes import logits_vary, require_batch_independence
from advgeom.models.readers import choose_reader, find_reject_class
from advgeom.runtime.runner import Job, Runner

Access = Literal["gradients", "scores", "labels"]

EOT_SAMPLES = 16  # draws per gradient of a stochastic model; more gain little against input noise
CHUNK_BYTES = 1 << 30  # of activations in one chunk of forward passes
COSTLY_ROW_BYTES = 1 << 24  # of activations, from which the test for randomness repeats only one input
LARGEST_BATCH_WITHOUT_GRADIENTS = 1 << 14  # a forest or a pipeline spends milliseconds on each call
ESTIMATOR_ACTIVATIONS = 4  # times its input: the copies that an estimator makes of a table


class OpenClassifier(OpenModel, Classifier):
    """A classifier inside `open_classifier`: borrowed, with its output form and classes worked out.

    A workflow opens it once and passes it to every stage, where it is accepted as a model.

    Attributes
    ----------
    model
        The user's model, inside an `Adapter` if it takes no tensors.
    access
        The most that the model gives an attack: "gradients", "scores" or "labels". A surrogate gives
        gradients. So does a network whose graph is cut, since BPDA may bridge the cut.
    class_list
        The model's own labels, or None if they are just its indices.
    reject_class
        The index of the reject class, or None. It is -1 for a label that is none of the classes.
    conditions
        What belongs to each of the inputs that it was opened for, or None if nothing does.
    rows
        With conditions, which of those inputs the next batch stands for. At first it is the sample. See `at`.
    """

    def __init__(
        self,
        classifier: Classifier,
        loan: Loan,
        x: Tensor,
        batch_size: int | None,
        conditions: Conditions | None = None,
    ) -> None:
        vars(self).update(vars(classifier))
        self.given = classifier
        self.open_surrogate: OpenClassifier | None = None
        self.few_probes = False
        self.independent_rows = False  # whether `require_independent_rows` has passed
        self.optimised_copies: dict[Any, Model] = {}
        sample = first_rows(x, batch_size)
        self.conditions = conditions or None
        self.rows = torch.arange(len(sample))
        trial = Trial(sample, self._conditions_of_rows(), loan)
        plain = self.output is not None or self.multi_label or trial.conditions.margin is not None
        model = adapt(classifier.model, trial, loan, self.decode, plain=plain)
        OpenModel.__init__(self, model, loan, x, batch_size)
        self.read = choose_reader(self.run, self.sample, self._placed_conditions(), classifier.reading)
        self.reject_class = find_reject_class(self.read, classifier.reading)
        self.access = self._find_access()
        if self.access != "gradients":
            self._size_without_gradients(batch_size, estimator=not callable(classifier.model))
        self.precision = max(self.read.precision, torch.finfo(self.dtype).eps)
        if self.conditions is not None:  # The test needs the sample's rows, which `at` replaces.
            self.stochastic = self.stochastic
        if isinstance(self.read, MarginReader) and self.classes == len(sample) + 1:
            self.at(self.rows[:1])(self.sample[:1])  # The reader refuses a margin for each pair of inputs.

    @property
    def classes(self) -> int:
        """The number of classes. If `read.open_ended`, the model may also answer with higher indices."""
        return self.read.classes

    def as_labels(self, indices: Any, n: int, name: str = "y") -> Tensor:
        """Check n class indices against the model. One that returns only labels learns of these classes."""
        if isinstance(self.read, LabelReader):
            self.read.include(as_labels(indices, n, None, name))
        labels = as_labels(indices, n, self.classes, name)
        if self.reject_class is not None and (labels == self.reject_class).any():
            raise AdvgeomError(
                f"{name} holds the reject class {self.reject!r}, which is no answer. Leave out those inputs."
            )
        return labels

    @property
    def real_classes(self) -> Tensor:
        """The indices of all classes but the reject class."""
        return torch.tensor([index for index in range(self.classes) if index != self.reject_class])

    def at(self, rows: Tensor) -> "OpenClassifier":
        """Return this classifier for a batch whose rows stand for these of the inputs it was opened for.

        Every pass must say so, since further inputs and a margin's `y` differ from input to input.
        """
        if self.conditions is None:
            return self
        other = copy.copy(self)
        other.rows = rows
        if isinstance(self.read, MarginReader):
            other.read = replace(self.read, conditions=other._placed_conditions())
        if self.open_surrogate is not None:
            other.open_surrogate = self.open_surrogate.at(rows)
        return other

    def bind(self, model: Model) -> Model:
        """Give the model, or a copy of it, the further inputs of `rows`."""
        return model if self.conditions is None else self._placed_conditions().bind(model)

    def predict(self, x: Inputs, extra_inputs: Any = None) -> Tensor:
        """Classify any number of inputs by what the model really returns. See `Classifier.predict`."""
        if extra_inputs is not None:
            return self.given.predict(x, extra_inputs)
        return self.answers(x).mode(0).values

    def answers(self, x: Inputs) -> Tensor:
        """Return the classes from single passes, as (passes, n). Only a stochastic model gets several."""
        return torch.stack([decide(self.scores(x).returned) for _ in range(self.draws)])

    def logits(self, x: Inputs) -> Tensor:
        """Return the logits of any number of inputs, from one pass each."""
        return self.scores(x).logits

    def scores(self, x: Inputs) -> Scores:
        """Run any number of inputs once. The result is on their device, or for inputs on disk on the CPU."""
        size = max(self.batch_size, CHUNK_BYTES // self.row_bytes)
        if len(x) <= size:
            return self._scores_in_batches(x[:])

        def compute(rows: slice) -> tuple[Tensor, ...]:
            return tuple(part.cpu() for part in self.at(self.rows[rows])._scores_in_batches(x[rows]))

        parts = [slice(start, start + size) for start in range(0, len(x), size)]
        if self.stochastic or self.conditions is not None:  # a saved chunk would not fit another pass
            outcomes = map(compute, parts)
        else:
            job = Job(
                title="Classifying",
                parts=parts,
                compute=compute,
                key=lambda: (self.fingerprint, x),
                replay=lambda rows, _: self.logits(x[rows.start : rows.start + self.batch_size]).cpu(),
            )
            outcomes = Runner.current().map(job)  # type: ignore[assignment]
        return Scores(*(torch.cat(column).to(x[:1].device) for column in zip(*outcomes, strict=True)))

    def __call__(self, x: Tensor) -> Tensor:
        """Return the logits of one batch, which are differentiable if autograd is on."""
        return self.read(self.run, x).logits

    @cached_property
    def stochastic(self) -> bool:
        """Whether the sample's scores change from pass to pass. Attacks test their examples for it too."""
        rows = slice(1 if self.row_bytes > COSTLY_ROW_BYTES else None)
        with seeded(0):
            return self.at(self.rows[rows]).varies(self.sample[rows])

    @property
    def draws(self) -> int:
        """The passes that stand for one input: one, or `eot_samples` if the model is stochastic."""
        return (self.eot_samples or EOT_SAMPLES) if self.stochastic else 1

    def with_options(self, **changes: Any) -> Classifier:
        """Return the user's classifier with other options. It is not open."""
        return self.given.with_options(**changes)

    def as_stochastic(self) -> "OpenClassifier":
        """Return this classifier for inputs on which it has turned out to be stochastic after all."""
        other = copy.copy(self)
        other.stochastic = True
        return other

    def without_surrogate(self) -> "OpenClassifier":
        """Return this classifier with its own gradient, whatever that is worth."""
        other = copy.copy(self)
        other.open_surrogate = None
        return other

    def without_scores(self) -> "OpenClassifier":
        """Return this classifier for a search that reads only labels, which halves an estimator's work."""
        other = copy.copy(self)
        other.model = without_scores(self.model)
        return other

    def with_few_probes(self) -> "OpenClassifier":
        """Return this classifier with a short test for randomness, for an attack whose queries are capped."""
        other = copy.copy(self)
        other.few_probes = True
        return other

    def taken_as_plain(self) -> "OpenClassifier":
        """Return this classifier without the tests for randomness and batch dependence, for unjudged work."""
        other = copy.copy(self)
        other.stochastic = False
        other.independent_rows = True
        return other

    def varies(self, x: Tensor) -> bool:
        """Say whether repeated passes over the same unchanged inputs give different scores."""
        return logits_vary(
            lambda: self._scores_in_batches(x).logits,
            self.precision,
            costly=self.access != "gradients",
            capped=self.few_probes,
        )

    def require_independent_rows(self) -> None:
        """Refuse a model whose answer for one input depends on the others in its batch."""
        if self.independent_rows or self.batch_size == 1 or self.stochastic:
            return
        sample = self.sample
        require_batch_independence(lambda rows: self.at(rows)(sample[rows]), len(sample), self.precision)
        self.independent_rows = True

    @property
    def notes(self) -> list[str]:
        """Sentences on how the model is run and judged, where that is not the plain way."""
        notes = []
        if self.loan.stopped_dropout:
            notes.append(
                "The model's dropout was in training mode, and is switched off here. If it is deployed with "
                "Monte Carlo dropout, pass --dropout or Classifier(model, dropout=True)."
            )
        if self.stochastic:
            notes.append(
                f"The model is stochastic. Its class for an input is the commonest in {self.draws} passes, "
                "and an example succeeds only if it fools most of a set of fresh passes."
            )
        return notes

    def settings(self) -> dict[str, Any]:
        """Return what a result records of how the model was read, where that is not the plain way."""
        entries = {
            "access": None if self.access == "gradients" else self.access,
            "classes": self.class_list and list(self.class_list.places),
            "reject": self.reject_class,
            "extra_inputs": self.conditions and (len(self.conditions.extra_inputs) or None),
        }
        return {name: value for name, value in entries.items() if value is not None}

    @property
    def fingerprint(self) -> tuple[Any, ...]:
        """Everything that decides the scores and gradients, for the key of a job."""
        bind = self.at(self.rows[:PROBE_INPUTS]).bind
        models = [
            fingerprint_model(one, self.sample, bind)
            for one in (self.model, self.surrogate)
            if one is not None
        ]
        return models, self.reading, self.batch_size, self.eot_samples, self.dropout, self.conditions

    def _conditions_of_rows(self) -> Conditions:
        return Conditions() if self.conditions is None else self.conditions[self.rows]

    def _placed_conditions(self) -> Conditions:
        return self._conditions_of_rows().to(self.device, self.dtype)

    def _placement(self, sample: Tensor) -> tuple[torch.device, torch.dtype]:
        if isinstance(self.model, Adapter):
            return torch.device("cpu"), sample.dtype
        return super()._placement(sample)

    def _find_access(self) -> Access:
        if self.surrogate is not None:
            return "gradients"
        if not self.read.has_scores:
            return "labels"
        if isinstance(self.model, Adapter):
            return "scores"
        return (
            "gradients" if self.loan.has_weights or differentiate(self, self.sample) is not None else "scores"
        )

    def _size_without_gradients(self, batch_size: int | None, *, estimator: bool) -> None:
        """Use large batches, since calls are costly, and a small sample, since queries are counted."""
        if self.conditions is None:
            self.sample = self.sample[:2]
        if estimator:
            self.row_bytes = ESTIMATOR_ACTIVATIONS * self.sample[0].nbytes
        self.largest_batch = LARGEST_BATCH_WITHOUT_GRADIENTS
        self.batch_size = self.batches.size = batch_size or self.default_batch_size(USUAL_BATCH)

    def _scores_in_batches(self, x: Tensor) -> Scores:
        def run(rows: slice) -> Scores:
            self.loan.restore_buffers(compare_values=True)
            batch = self.at(self.rows[rows])
            return batch.read(batch.run, x[rows])

        if not len(x):
            empty = torch.zeros(0, self.classes + self.read.open_ended, device=x.device)
            return Scores(empty, empty)
        parts = self.batches.map(run, len(x))
        scores = Scores(*(torch.cat(column).to(x.device) for column in zip(*parts, strict=True)))
        self.read.require_consistent(scores)
        return scores


@contextmanager
def open_classifier(
    model: Model,
    x: Tensor,
    *,
    output: Selector = None,
    batch_size: int | None = None,
    seed: int = 0,
    conditions: Conditions | None = None,
) -> Iterator[OpenClassifier]:
    """Borrow a model for inputs like `x`. A classifier that is open already only gets a new random stream."""
    classifier = as_classifier(model, output)
    if isinstance(classifier, OpenClassifier) and conditions:
        classifier = classifier.given
    if isinstance(classifier, OpenClassifier):
        require_count("seed", seed, 0)
        with seeded(seed):
            yield classifier if batch_size is None else classifier.with_batch_size(batch_size)
        return
    with ExitStack() as stack:
        runnable = classifier.model if callable(classifier.model) else classifier
        loan = stack.enter_context(borrowed(runnable, seed, keep_dropout=classifier.dropout))
        loan.tally = classifier.tally
        opened = OpenClassifier(classifier, loan, x, batch_size, conditions)
        if classifier.surrogate is not None:
            opened.open_surrogate = stack.enter_context(_open_surrogate(opened, classifier.surrogate, seed))
        yield opened


@contextmanager
def _open_surrogate(classifier: OpenClassifier, surrogate: Model, seed: int) -> Iterator[OpenClassifier]:
    """Open a surrogate, which may return plain scores even if its model needs a selector."""
    with borrowed(surrogate, seed, keep_dropout=classifier.dropout) as loan:
        sample, conditions = classifier.sample, classifier.conditions
        trial = Trial(sample, (conditions or Conditions())[classifier.rows], loan)
        try:
            plain = isinstance(trial.run(surrogate, *placement(surrogate, sample)), Tensor)
        except (RuntimeError, ValueError):  # Opening it names the cause.
            plain = False
        output = None if plain and not callable(classifier.output) else classifier.output
        given = Classifier(surrogate, output, multi_label=classifier.multi_label)
        opened = OpenClassifier(given, loan, sample, classifier.batch_size, conditions)
        if isinstance(classifier.read, LabelReader):
            classifier.read.close(opened.classes)
        if opened.classes != classifier.classes:
            raise AdvgeomError(
                f"The surrogate has {opened.classes} classes, and the model {classifier.classes}. "
                "Pass a surrogate with the same outputs."
            )
        yield opened
