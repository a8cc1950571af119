"""What is settled before any attack: the classifiers, the data, and the test inputs to run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from advgeom.attacks.references import References
from advgeom.attacks.run import AttackOptions
from advgeom.core.rows import Inputs, excerpt
from advgeom.core.storage import PathLike, fingerprint
from advgeom.data import Data, Schema, Source
from advgeom.loading.class_matching import read_names
from advgeom.loading.data_matching import match_data
from advgeom.loading.models import LoadedModel, load_with_notes
from advgeom.models.borrowing import Model
from advgeom.models.classifier import Classifier, OpenClassifier, as_classifier, open_classifier
from advgeom.models.converted import is_converted
from advgeom.models.devices import placed
from advgeom.models.labels import LabelReader
from advgeom.threat import Constraints
from advgeom.workflows.evaluation.methods import Catalogue
from advgeom.workflows.evaluation.options import DataOptions, ModelOptions, RunOptions
from advgeom.workflows.evaluation.plan import LARGE_SAMPLES, is_large
from advgeom.workflows.evaluation.rules import Rules
from advgeom.workflows.evaluation.threats import input_span, rules_hash, settle_threat, shared_by_all

FEWEST_HELD_OUT = 100  # inputs from which a temperature is worth fitting
MOST_HELD_OUT = 5000  # more change neither the temperature nor the accuracy much
MOST_HELD_OUT_IF_LARGE = 500  # keeps their passes in proportion to the attacks on a large model


def load_classifier(
    model: Model | PathLike,
    options: ModelOptions,
    weights: PathLike | None = None,
    surrogate: Model | None = None,
) -> LoadedModel:
    """Load a model as a `Classifier`. The options that are given replace those that it has already."""
    loaded = load_with_notes(model, weights=weights, mean=options.mean, std=options.std)
    given = as_classifier(loaded.model, options.output)
    classifier = given.with_options(
        surrogate=given.surrogate if surrogate is None else surrogate,
        eot_samples=options.eot_samples or given.eot_samples,
        dropout=options.dropout or given.dropout,
        reject=given.reject if options.reject is None else options.reject,
        multi_label=options.multi_label or given.multi_label,
        threshold=given.threshold if options.threshold is None else options.threshold,
    )
    return replace(loaded, model=classifier)


def describe_model(loaded: LoadedModel) -> dict[str, Any]:
    """Return the settings that say which weights a report describes, and how they were run."""
    classifier = as_classifier(loaded.model)
    module = classifier.model if isinstance(classifier.model, nn.Module) else nn.Module()
    return {
        **loaded.provenance(),
        "trainable": next(module.parameters(), None) is not None and not is_converted(module),
        "surrogate": classifier.surrogate is not None,
        "eot_samples": classifier.eot_samples,
        "dropout": classifier.dropout,
        "reject": None if classifier.reject is None else str(classifier.reject),
        "multi_label": classifier.multi_label,
    }


@dataclass(frozen=True)
class Sample:
    """The rows of the test set that a run uses.

    Attributes
    ----------
    indices
        The rows to attack, in order.
    held_out
        The rows on which confidence is calibrated.
    notes
        A sentence if the two overlap.
    """

    indices: Tensor
    held_out: Tensor
    notes: tuple[str, ...] = ()

    @staticmethod
    def order(size: int, seed: int) -> Tensor:
        """Shuffle the rows, because a test set may be sorted."""
        return torch.randperm(size, generator=torch.Generator().manual_seed(int(seed)))

    @staticmethod
    def draw(size: int, samples: int, most_held_out: int, seed: int) -> "Sample":
        """Take the first rows of `order` for the attacks, and the next ones for the calibration."""
        order = Sample.order(size, seed)
        indices = order[:samples].sort().values
        held_out = order[samples : samples + most_held_out]
        if len(held_out) >= FEWEST_HELD_OUT:
            return Sample(indices, held_out)
        note = (
            f"Fewer than {FEWEST_HELD_OUT} test inputs are left over, so confidence is calibrated on the "
            "audited ones."
        )
        return Sample(indices, order[-most_held_out:], (note,))

    @property
    def tested(self) -> Tensor:
        """Every row that is run, once: first `indices`, and then the other held-out rows."""
        return torch.cat([self.indices, self.held_out[~torch.isin(self.held_out, self.indices)]])


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Open classifiers with the data that they take.

    Attributes
    ----------
    classifiers
        In the order given.
    data
        The data set as they take it.
    sample
        The test rows to run.
    inputs, labels
        The rows `sample.indices`. They are on the CPU, and so is every result that is made from them.
    attack_options
        The valid examples for `inputs`, the references and the seed, with no goal yet.
    rules
        The same in words, with the units of the distances.
    schema
        A table's columns with those rules applied, or None.
    large
        Whether a model is so large that the defaults shrink.
    model_options, options
        How the models are run, and how much work to do.
    notes
        What was guessed about the data, or limits its use.
    """

    classifiers: list[OpenClassifier]
    data: Data
    sample: Sample
    inputs: Tensor
    labels: Tensor
    attack_options: AttackOptions
    rules: Rules
    schema: Schema | None
    large: bool
    model_options: ModelOptions
    options: RunOptions
    notes: list[str]

    @property
    def reference(self) -> tuple[Inputs, Tensor]:
        """The training inputs and their classes, from which searches without gradients start."""
        return self.data.x_train, self.data.y_train

    @cached_property
    def span(self) -> float:
        """The range of the test inputs, in the units of the distances."""
        scale = Constraints.of(self.attack_options.constraints).scale
        return input_span(excerpt(self.data.x_test), scale)

    def catalogue(self, classifier: OpenClassifier) -> Catalogue:
        """Return the attacks that suit one of the classifiers."""
        return Catalogue.of(classifier, self.options.effort, self.span)

    def settings(self) -> dict[str, Any]:
        """Return what a result records of the run. Two runs are comparable if both hashes agree."""
        shared = replace(shared_by_all(self.attack_options, self.inputs), constraints=None).settings()
        inputs = self.inputs.float().nan_to_num(torch.inf)
        return {
            **{name: shared[name] for name in ("bounds", "levels", "channel_axis", "seed")},
            "effort": self.options.effort,
            "units": self.rules.units,
            "inputs_hash": fingerprint({"inputs": inputs, "labels": self.labels}),
            "rules_hash": rules_hash(self.attack_options, self.inputs),
        }


@dataclass(frozen=True)
class Subjects:
    """The models on their device, and the data as they take it. No input has been chosen yet."""

    models: list[Model]
    data: Data
    model_options: ModelOptions
    data_options: DataOptions
    seed: int

    @staticmethod
    def load(
        models: Sequence[Model],
        source: Source,
        model_options: ModelOptions,
        data_options: DataOptions,
        seed: int,
    ) -> "Subjects":
        """Read the data, and match it to the models."""
        names = read_names(data_options.classes)
        matched = match_data(
            [_with_reject_index(as_classifier(model), names) for model in models],
            source,
            shape=data_options.shape,
            label=data_options.label,
            classes=names,
            constraints=data_options.constraints,
            batch_size=model_options.batch_size,
            seed=seed,
        )
        # Every copy is made before any model is borrowed, since models may share their modules.
        on_device = [placed(model, model_options.device, matched.data.x_test[:2]) for model in matched.models]
        return Subjects(on_device, matched.data, model_options, data_options, seed)

    @contextmanager
    def opened(self) -> Iterator[list[OpenClassifier]]:
        """Keep the models open until the block ends."""
        with ExitStack() as stack:
            classifiers = []
            for model in self.models:
                opened = open_classifier(
                    model, self.data.x_test[:4], batch_size=self.model_options.batch_size, seed=self.seed
                )
                classifiers.append(stack.enter_context(opened))
                read = classifiers[-1].read
                if isinstance(read, LabelReader):  # It has at least the data's classes.
                    read.include(torch.arange(len(self.data.classes)))
                classifiers[-1].require_independent_rows()
            yield classifiers

    def setup(
        self,
        classifiers: list[OpenClassifier],
        options: RunOptions,
        usual_samples: int,
        held_out: int | None = None,
    ) -> Setup:
        """Draw the inputs for the opened models, and settle which examples are valid for those.

        `usual_samples` is the default number of inputs to attack, unless a model is large. `held_out`
        replaces the usual limit on the inputs for calibration.
        """
        data, large = self.data, any(map(is_large, classifiers))
        samples = options.samples or (LARGE_SAMPLES if large else usual_samples)
        sample = Sample.draw(len(data.y_test), samples, held_out or most_held_out(large), options.seed)
        inputs = data.x_test[sample.indices].cpu()
        valid = settle_threat(data, sample.indices, inputs, self.data_options)
        references = References(data.x_train, data.y_train.cpu())
        return Setup(
            classifiers=classifiers,
            data=data,
            sample=sample,
            inputs=inputs,
            labels=data.y_test[sample.indices].cpu(),
            attack_options=replace(valid.options, references=references, seed=options.seed),
            rules=valid.rules,
            schema=valid.schema,
            large=large,
            model_options=self.model_options,
            options=options,
            notes=[*data.notes, *valid.notes, *sample.notes],
        )


@contextmanager
def open_setup(
    models: Sequence[Model],
    source: Source,
    model_options: ModelOptions,
    data_options: DataOptions,
    options: RunOptions,
    usual_samples: int,
) -> Iterator[Setup]:
    """Take all the steps of `Subjects` at once, and keep the models open until the block ends."""
    subjects = Subjects.load(models, source, model_options, data_options, options.seed)
    with subjects.opened() as classifiers:
        yield subjects.setup(classifiers, options, usual_samples)


def most_held_out(large: bool) -> int:
    """Return how many further test inputs are classified, for the calibration and the accuracy."""
    return MOST_HELD_OUT_IF_LARGE if large else MOST_HELD_OUT


def _with_reject_index(classifier: Classifier, names: Sequence[str] | None) -> Classifier:
    """Look a reject class up among the run's class names, if the model has no labels of its own."""
    if names is None or classifier.class_list is not None or not isinstance(classifier.reject, str):
        return classifier
    known = classifier.reject in names
    return classifier.with_options(reject=names.index(classifier.reject)) if known else classifier
