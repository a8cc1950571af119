"""The judge: a user's classifier, exactly as it answers.

Every class that counts toward accuracy or an attack's success comes from here; `attacks/judging.py` holds it
against the goal. What helps an attack to search, such as an optimised copy or a substituted backward pass,
stands apart in `attacks/search.py`.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from inspect import signature
from typing import Any, Literal

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import Inputs
from advgeom.core.seeding import generator_states, seeded
from advgeom.core.validation import as_inputs, as_labels, require_count
from advgeom.models.adapters import (
    Adapter,
    Decode,
    Trial,
    adapt,
    estimator_classes,
    for_frame,
    is_model,
    without_scores,
)
from advgeom.models.borrowing import Loan, Model, Tally, borrowed, placement
from advgeom.models.conditions import Conditions, as_extra_inputs
from advgeom.models.fingerprint import PROBE_INPUTS, fingerprint_model
from advgeom.models.labels import ClassList, LabelReader, UnknownLabelError, label_text
from advgeom.models.margins import MarginReader, label_set_indices
from advgeom.models.open_model import USUAL_BATCH, OpenModel, differentiate, first_rows
from advgeom.models.outputs import Scores, Selector, decide, magnitude
from advgeom.models.readers import Reading, choose_reader, find_reject_class
from advgeom.runtime.runner import Job, Runner

Access = Literal["gradients", "scores", "labels"]

EOT_SAMPLES = 16  # draws per gradient of a stochastic model; more gain little against input noise
CHUNK_BYTES = 1 << 30  # of activations in one chunk of forward passes
REPEATS = 32  # passes that miss a change in one pass of five with a probability below 0.001
REPEATS_AFTER_A_DRAW = 256  # for a model that was seen to draw random numbers, which may rarely matter
# Without gradients, queries are the cost that counts. Rarer randomness still shows when examples are judged.
REPEATS_WITHOUT_GRADIENTS = 2
LARGEST_BATCH_WITHOUT_GRADIENTS = 1 << 14  # a forest or a pipeline spends milliseconds on each call
ESTIMATOR_ACTIVATIONS = 4  # times its input: the copies that an estimator makes of a table
RANDOM_SPREAD = 1e-3  # a change of the logits between passes, as a share of their size, that is no rounding
# Other rows may move a row's logits by this share of their range. Dynamic quantisation stays below it.
BATCH_SPREAD = 0.05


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
            The index of each input's class. It is -1 where a score is NaN, or for a `reject` label that is
            none of the classes. A multi-label model gives a row of booleans for each input. For a stochastic
            model the answer is the commonest in `eot_samples` passes.
        """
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
                return classifier.predict(x)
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
        with seeded(0):
            return self.varies(self.sample)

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
        states = generator_states()
        first = self._scores_in_batches(x).logits
        limit = max(RANDOM_SPREAD, 4 * self.precision) * magnitude(first)
        repeats = REPEATS if self.access == "gradients" else REPEATS_WITHOUT_GRADIENTS
        repeats = repeats if generator_states() == states else REPEATS_AFTER_A_DRAW
        for _ in range(REPEATS_WITHOUT_GRADIENTS if self.few_probes else repeats):
            again = self._scores_in_batches(x).logits
            if not torch.equal(again, first) and ((again - first).nan_to_num(0).abs().amax(1) > limit).any():
                return True
        return False

    def require_independent_rows(self) -> None:
        """Refuse a model whose answer for one input depends on the others in its batch.

        Two rows of the sample are each tried among the other rows, and among copies of themselves.
        """
        if self.independent_rows or self.batch_size == 1 or self.stochastic:
            return
        together = self(self.sample).nan_to_num(0, 0, 0)
        leading = together.topk(2)
        allowed = BATCH_SPREAD * (leading.values.max() - leading.values.min())
        allowed += 8 * self.precision * magnitude(together).max()
        for row in range(min(2, len(self.sample))):
            copies = torch.full((len(self.sample),), row)
            apart = self.at(copies)(self.sample[copies])[row].nan_to_num(0, 0, 0)
            if (apart - together[row])[leading.indices[row]].diff().abs() > allowed:
                raise AdvgeomError(
                    "The model's answer for one input depends on the other inputs in its batch, as with "
                    "batch statistics (track_running_stats=False), so an input has no one class. Give the "
                    "model fixed statistics, or pass batch_size=1 if it is deployed on single inputs."
                )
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


def with_class_names(model: Any, x: Tensor, names: Sequence[Any], output: Selector = None) -> Classifier:
    """Give a function the data's class names, if it returns labels that are no indices and lists none."""
    classifier = as_classifier(model, output)
    if classifier.class_list or classifier.multi_label or isinstance(classifier.model, torch.nn.Module):
        return classifier
    # The first answer shows nothing if it is 1 and others are -1, or if it is a word for "reject".
    signed = any(str(name).startswith("-") for name in names)
    rejects_in_words = classifier.reject is not None and classifier.reading.reject_index is None
    with suppress(UnknownLabelError), open_classifier(classifier, x[:1]) as opened:
        # Floating-point signs pass for a score, and a score is positive for the second of -1 and 1.
        signs = list(map(label_text, names)) == ["-1", "1"] and isinstance(opened.model, Adapter)
        if not (signs or ((signed or rejects_in_words) and opened.read.open_ended)):
            return classifier
    return classifier.with_options(classes=ClassList(names, complete=False))


def class_indices(model: Any, y: Any, name: str = "y") -> Any:
    """Turn a user's labels into class indices. An open classifier is given indices already."""
    if isinstance(model, OpenClassifier) or y is None:
        return y
    classifier = as_classifier(model)
    if classifier.multi_label:
        return label_set_indices(y, name)
    return y if classifier.class_list is None else classifier.class_list.indices(y, name)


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
