"""What the trace and the entanglement both start from: an open model, its layers, references and examples."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_labels, warn_near_chance
from advgeom.data.table_inputs import encoded_reference
from advgeom.data.table_models import for_schema
from advgeom.manifold.examples import BatchOptions, ExampleSet, example_set
from advgeom.manifold.input_space import InputSpace
from advgeom.manifold.reference import Reference
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier, as_classifier, class_indices, open_classifier
from advgeom.models.layers import INPUT, Layer, list_layers
from advgeom.models.outputs import Selector

FIRST_SAMPLE = 32  # references on which the model is first tried, and the fewest that are classified
ACCURACY_SAMPLE = 200  # references that are classified, which is enough to notice accuracy near chance
ACCURACY_BYTES = 1 << 29  # of their activations: a large model classifies fewer, or that would be a pass
SMALL_BATCH = 32  # every layer's activations are copied, so passes are smaller than in an attack


@dataclass(frozen=True)
class Subject:
    """A model with its chosen layers, the references, and the sets of examples by name."""

    classifier: OpenClassifier
    layers: list[Layer]
    reference: Reference
    sets: dict[Any, ExampleSet]

    @property
    def distinct(self) -> list[Layer]:
        """The layers that compute values of their own. The input is as wide as its coordinates."""
        firsts = {layer.origin: layer for layer in reversed(self.layers)}
        if self.reference.space is not None and INPUT in firsts:
            firsts[INPUT] = replace(firsts[INPUT], shape=(self.reference.space.width,))
        return [firsts[origin] for origin in dict.fromkeys(layer.origin for layer in self.layers)]

    @property
    def columns(self) -> list[int]:
        """Each layer's place in `distinct`. One that only passes values on shares an earlier layer's."""
        origins = [layer.origin for layer in self.distinct]
        return [origins.index(layer.origin) for layer in self.layers]

    def warn_if_near_chance(self) -> None:
        """Classify some references, since accuracy near chance suggests wrong labels or preprocessing."""
        affordable = max(FIRST_SAMPLE, ACCURACY_BYTES // self.classifier.row_bytes)
        rows = _spread(self.reference, min(ACCURACY_SAMPLE, affordable))
        predicted = self.classifier.predict(self.reference.take(rows)).cpu()
        warn_near_chance(predicted, self.reference.labels[rows], self.classifier.classes)


@contextmanager
def open_subject(
    model: Model,
    named: Mapping[Any, Any],
    reference: Any,
    batch: BatchOptions,
    *,
    layers: str | Iterable[str] | None,
    output: Selector,
    batch_size: int | None,
    seed: int,
) -> Iterator[Subject]:
    """Borrow the model, and classify the examples afresh. The arguments are those of `trace`."""
    if not named:
        raise AdvgeomError("The dict of examples is empty. Pass at least one set.")
    constraints = [batch.constraints_of(value) for value in named.values()]
    model, reference = _for_tables(model, named.values(), reference, output)
    references = Reference(reference, missing=any(rules.missing for rules in constraints))
    with open_classifier(
        model, references.take(_spread(references, FIRST_SAMPLE)), batch_size=batch_size, seed=seed
    ) as classifier:
        classifier.require_independent_rows()
        small = min(classifier.batch_size, classifier.default_batch_size(SMALL_BATCH))
        classifier = classifier.with_batch_size(batch_size or small)
        as_labels(references.labels, len(references), classifier.classes, "reference y")
        chosen = list_layers(classifier.model, classifier.sample, layers)
        sets = {name: example_set(classifier, value, batch) for name, value in named.items()}
        queries = [x for one in sets.values() for x in (one.examples, one.clean) if x is not None]
        references.space = InputSpace.of(constraints, references.inputs, queries)
        yield Subject(classifier, chosen, references, sets)


def _spread(references: Reference, most: int) -> Tensor:
    """Pick evenly spread references."""
    return torch.arange(0, len(references), math.ceil(len(references) / most))


def _for_tables(model: Model, sets: Iterable[Any], reference: Any, output: Selector) -> tuple[Model, Any]:
    """Read a DataFrame of references as the attack read its inputs, and an estimator's labels as classes."""
    classifier = as_classifier(model, output)
    for adv in [one for one in sets if isinstance(one, Adversarial) and one.schema is not None][:1]:
        classifier = for_schema(classifier, adv.schema, adv.inputs)
        reference = encoded_reference(reference, adv.schema, adv.inputs.dtype)
    if isinstance(reference, tuple) and len(reference) == 2:
        reference = reference[0], class_indices(classifier, reference[1], "reference y")
    return classifier, reference
