"""The judge: a user's classifier, exactly as it answers.

Every class that counts toward accuracy or an attack's success comes from here; `attacks/judging.py` holds it
against the goal. What helps an attack to search, such as an optimised copy or a substituted backward pass,
stands apart in `attacks/search.py`.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import Inputs
from advgeom.core.seeding import generator_states, seeded
from advgeom.core.validation import as_inputs, require_count
from advgeom.models.borrowing import Loan, Model, borrowed
from advgeom.models.fingerprint import fingerprint_model
from advgeom.models.open_model import OpenModel
from advgeom.models.outputs import OutputReader, Scores, Selector, decide, magnitude
from advgeom.runtime.runner import Job, Runner

EOT_SAMPLES = 16  # draws per gradient of a stochastic model; more gain little against input noise
CHUNK_BYTES = 1 << 30  # of activations in one chunk of forward passes
REPEATS = 32  # passes that miss a change in one pass of five with a probability below 0.001
REPEATS_AFTER_A_DRAW = 256  # for a model that was seen to draw random numbers, which may rarely matter
RANDOM_SPREAD = 1e-3  # a change of the logits between passes, as a share of their size, that is no rounding
# Other rows may move a row's logits by this share of their range. Dynamic quantisation stays below it.
BATCH_SPREAD = 0.05


class Classifier:
    """A model with the options that say how to read and attack it. It is accepted wherever a model is.

    Parameters
    ----------
    model
        An `nn.Module` or a function that maps a batch to class scores: logits, probabilities,
        log-probabilities, or one logit or probability.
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

    Raises
    ------
    AdvgeomError
        If `model` or `surrogate` cannot be called, or `eot_samples` is no positive whole number.

    Examples
    --------
    >>> import torch
    >>> classifier = Classifier(lambda x: {"scores": x, "features": -x}, output="scores")
    >>> classifier.predict(torch.tensor([[0.2, 0.9], [0.7, 0.1]]))
    tensor([1, 0])
    """

    def __init__(
        self,
        model: Model,
        output: Selector = None,
        surrogate: Model | None = None,
        eot_samples: int | None = None,
        *,
        dropout: bool = False,
    ) -> None:
        for name, value in (("model", model), ("surrogate", model if surrogate is None else surrogate)):
            if not callable(value):
                raise AdvgeomError(
                    f"The {name} is a {type(value).__name__}, which cannot be called. Pass an nn.Module or "
                    "a function; load a state dict into its module first."
                )
        if isinstance(model, Classifier):
            raise AdvgeomError("The model is a Classifier already. Pass its .model, with all the options.")
        if eot_samples is not None:
            require_count("eot_samples", eot_samples)
        self.model = model
        self.output = output
        self.surrogate = None if surrogate is None else unwrapped(surrogate)
        self.eot_samples = eot_samples
        self.dropout = dropout

    def predict(self, x: Any) -> Tensor:
        """Classify inputs by what the model really returns.

        Parameters
        ----------
        x
            A batch of shape (n, ...).

        Returns
        -------
        Tensor
            The class of each input, or -1 where a score is NaN. For a stochastic model it is the commonest
            answer in `eot_samples` passes.
        """
        x = as_inputs(x)
        with open_classifier(self, x) as classifier:
            return classifier.predict(x)

    def __call__(self, x: Tensor) -> Any:
        """Run the model itself, so that a classifier can stand wherever a function is expected."""
        return self.model(x)

    def with_model(self, model: Model, surrogate: Model | None = None) -> "Classifier":
        """Return a classifier with the same options around another model, and another surrogate if given."""
        surrogate = self.surrogate if surrogate is None else surrogate
        return Classifier(model, self.output, surrogate, self.eot_samples, dropout=self.dropout)


class OpenClassifier(OpenModel, Classifier):
    """A classifier inside `open_classifier`: borrowed, with its output form and classes worked out.

    A workflow opens it once and passes it to every stage, where it is accepted as a model.
    """

    def __init__(self, classifier: Classifier, loan: Loan, x: Tensor, batch_size: int | None) -> None:
        vars(self).update(vars(classifier))
        OpenModel.__init__(self, classifier.model, loan, x, batch_size)
        self.read = OutputReader(self.run, self.sample, self.output)
        self.classes = self.read.classes
        self.precision = max(self.read.precision, torch.finfo(self.dtype).eps)
        self.open_surrogate: OpenClassifier | None = None
        self.independent_rows = False  # whether `require_independent_rows` has passed
        self.optimised_copies: dict[Any, Model] = {}

    def predict(self, x: Inputs) -> Tensor:
        """Classify any number of inputs by what the model really returns. See `Classifier.predict`."""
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
            return tuple(part.cpu() for part in self._scores_in_batches(x[rows]))

        parts = [slice(start, start + size) for start in range(0, len(x), size)]
        if self.stochastic:  # a saved chunk would give every pass the same draw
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
        for _ in range(REPEATS if generator_states() == states else REPEATS_AFTER_A_DRAW):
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
            apart = self(self.sample[row].expand_as(self.sample))[row].nan_to_num(0, 0, 0)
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

    @property
    def fingerprint(self) -> tuple[Any, ...]:
        """Everything that decides the scores and gradients, for the key of a job."""
        surrogate = None if self.surrogate is None else fingerprint_model(self.surrogate, self.sample)
        return super().fingerprint, self.output, surrogate, self.eot_samples, self.dropout

    def _scores_in_batches(self, x: Tensor) -> Scores:
        def run(rows: slice) -> Scores:
            self.loan.restore_buffers(compare_values=True)
            return self.read(self.run, x[rows])

        if not len(x):
            empty = torch.zeros(0, self.classes, device=x.device)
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
    return Classifier(model.model, output, model.surrogate, model.eot_samples, dropout=model.dropout)


@contextmanager
def open_classifier(
    model: Model, x: Tensor, *, output: Selector = None, batch_size: int | None = None, seed: int = 0
) -> Iterator[OpenClassifier]:
    """Borrow a model for inputs like `x`. A classifier that is open already only gets a new random stream."""
    classifier = as_classifier(model, output)
    if isinstance(classifier, OpenClassifier):
        require_count("seed", seed, 0)
        with seeded(seed):
            yield classifier if batch_size is None else classifier.with_batch_size(batch_size)
        return
    with ExitStack() as stack:
        loan = stack.enter_context(borrowed(classifier.model, seed, keep_dropout=classifier.dropout))
        opened = OpenClassifier(classifier, loan, x, batch_size)
        if classifier.surrogate is not None:
            opened.open_surrogate = stack.enter_context(_open_surrogate(opened, classifier.surrogate, seed))
        yield opened


@contextmanager
def _open_surrogate(classifier: OpenClassifier, surrogate: Model, seed: int) -> Iterator[OpenClassifier]:
    """Open a surrogate, which may return plain scores even if its model needs a selector."""
    with borrowed(surrogate, seed, keep_dropout=classifier.dropout) as loan:
        plain = isinstance(OpenModel(surrogate, loan, classifier.sample, None).run(classifier.sample), Tensor)
        output = None if plain and not callable(classifier.output) else classifier.output
        opened = OpenClassifier(Classifier(surrogate, output), loan, classifier.sample, classifier.batch_size)
        if opened.classes != classifier.classes:
            raise AdvgeomError(
                f"The surrogate has {opened.classes} classes, and the model {classifier.classes}. "
                "Pass a surrogate with the same outputs."
            )
        yield opened
