"""Tracing examples through a model's layers (Pócoš, Bečková and Farkaš 2022)."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count
from advgeom.manifold.activations import Activations
from advgeom.manifold.class_hulls import class_distances
from advgeom.manifold.crossing import clean_in_class
from advgeom.manifold.examples import BatchOptions, ExampleSet
from advgeom.manifold.measures import MEASURES, Neighbourhood
from advgeom.manifold.neighbour_search import working_type
from advgeom.manifold.neighbourhoods import Neighbourhoods, Queries, find_neighbourhoods
from advgeom.manifold.reference import Reference
from advgeom.manifold.result import NO_NEIGHBOUR, Trace
from advgeom.manifold.subject import Subject, open_subject
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier
from advgeom.models.outputs import Selector
from advgeom.runtime.runner import Runner
from advgeom.threat.constraints import Constraints

SetName = tuple[Any, str | None]  # the user's name for a set, and which of its controls is meant, if any


def trace(
    model: Model,
    examples: Any,
    *,
    reference: Any,
    labels: Any = None,
    clean: Any = None,
    rubbish: bool = False,
    constraints: Constraints | None = None,
    layers: str | Iterable[str] | None = None,
    k: int = 100,
    controls: int | None = 100,
    hulls: int | None = None,
    images: int | None = 32,
    neighbours: int = 10,
    memory: int | None = None,
    output: Selector = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Any:
    """Follow misclassified examples through the layers, among the activations of labelled references.

    At each layer an example's activation is compared with its k nearest references, and projected onto
    their convex hull. The measures are those of Pócoš, Bečková and Farkaš (2022), for all class pairs at
    once. `Trace` defines them.

    Parameters
    ----------
    model
        An `nn.Module`, a function or a `Classifier`. It classifies the examples afresh.
    examples
        An attack's result, or a batch of inputs, or a dict of either. The sets in a dict share their
        passes over the references.
    reference
        The labelled inputs: (x, y), where x may be memory-mapped, or a `Dataset` or `DataLoader`.
    labels
        The original classes of a batch of examples.
    clean
        The inputs from which a batch of examples was made. They are needed for the controls.
    rubbish
        Whether a batch of examples has no original classes.
    constraints
        The rules that a batch of examples obeys. The noise control obeys them too, and distances between
        inputs are in their units. An attack's result brings its own.
    layers
        Names or patterns of layers. The default is the input and every leaf module.
    k
        The number of neighbours.
    controls
        The most rows of each set that get a clean and a noisy control. None is all.
    hulls
        The most rows of each set that are projected onto hulls, with their controls. The other rows get no
        distances, which on a deep network saves running the references again. None is all.
    images
        The most of those rows whose projected images are stored. None is all.
    neighbours
        How many of the k nearest references have their indices stored, for each row and layer.
    memory
        The bytes of activations to hold at a time; more saves passes. The default is 0.3 GB and
        0.25 MB per traced example. It is doubled where that saves a quarter of the work, and stops at 2 GB
        unless k activations of one layer need more.
    output
        Where the scores are, if the model returns several values: an index, a key or a function.
    batch_size
        The number of inputs per pass. By default it follows from the size of the activations.
    seed
        Decides which rows get controls and hulls, the controls' noise, and the draws of a stochastic model.

    Returns
    -------
    Trace or dict of Trace
        One trace, or for a dict of examples a dict with the same keys.

    Raises
    ------
    AdvgeomError
        If a class that is involved has fewer than k references, a layer is unknown, activations are not
        finite or depend on the rest of the batch, `memory` is too small, or the arguments do not match.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 40)[:, None]
    >>> y = (x[:, 0] > 0).long()
    >>> model = torch.nn.Sequential(torch.nn.Identity())  # its one logit is the input
    >>> trace(model, x[-2:], labels=y[:2], clean=x[:2], reference=(x, y), k=3).crossing
    tensor([0, 0])
    """
    require_count("k", k)
    require_count("neighbours", neighbours, 0)
    for option, value in (("memory", memory), ("controls", controls), ("hulls", hulls), ("images", images)):
        if value is not None:
            require_count(option, value, 0)
    named = examples if isinstance(examples, Mapping) else {None: examples}
    batch = BatchOptions(labels, clean, rubbish, constraints)
    with open_subject(
        model, named, reference, batch, layers=layers, output=output, batch_size=batch_size, seed=seed
    ) as subject:
        if not isinstance(model, OpenClassifier):  # A workflow has measured the accuracy already.
            subject.warn_if_near_chance()
        references = len(subject.reference)
        if k > references:
            raise AdvgeomError(f"k is {k}, but there are only {references} references. Lower k.")
        sets: dict[SetName, ExampleSet] = {}
        projected = {}
        for name, one in subject.sets.items():
            sets[name, None] = one
            sets |= {(name, kind): control for kind, control in one.controls(controls, seed).items()}
            projected[name] = one.rows[one.draw(hulls, torch.Generator().manual_seed(seed))]
        joint = _JointTrace(subject, sets, projected, k, neighbours)
        joint.measure(memory, Runner.current())

    settings = {"k": k, "references": references, "seed": seed, "kinds": [one.kind for one in subject.layers]}
    results = {name: joint.result(name, images, settings) for name in named}
    return results if isinstance(examples, Mapping) else results[None]


class _JointTrace:
    """The traced rows of all sets and their controls, taken together as one batch of queries.

    `projected` holds the rows of each of the user's sets that are projected onto hulls.
    """

    def __init__(
        self,
        subject: Subject,
        sets: Mapping[SetName, ExampleSet],
        projected: Mapping[Any, Tensor],
        k: int,
        neighbours: int,
    ) -> None:
        self.classifier = classifier = subject.classifier
        self.reference = subject.reference
        self.layers = subject.layers
        self.distinct = subject.distinct
        self.columns = subject.columns
        self.sets = sets
        self.k = k
        self.neighbours = min(neighbours, k)
        self.dtype = working_type(classifier.sample)

        self.projected = {name: torch.isin(one.rows, projected[name[0]]) for name, one in sets.items()}
        self.queries, places = _queries(
            list(sets.values()), list(self.projected.values()), classifier.classes
        )
        self.places = dict(zip(sets, places, strict=True))  # where each set's rows are among the queries
        _require_class_sizes(self.reference, self.queries.pairs, k, classifier.classes)

        self.found = Neighbourhoods.empty(0, len(self.distinct), k, self.dtype)
        self.measures = dict.fromkeys(MEASURES, torch.empty(0, len(self.distinct), dtype=self.dtype))

    def measure(self, memory: int | None, runner: Runner) -> None:
        """Find every query's neighbourhood at each distinct layer, and compute all measures from it."""
        pairs = self.queries.pairs
        if not len(pairs):
            return
        activations = Activations(self.classifier, self.reference, self.distinct, self.dtype, runner)
        self.found = find_neighbourhoods(activations, self.distinct, self.queries, self.k, memory)
        to_classes = class_distances(self.found, pairs, self.reference, runner)
        by_layer = [
            Neighbourhood(
                reference_labels=self.reference.labels,
                original=pairs[:, :1],
                predicted=pairs[:, 1:],
                nearest=self.found.nearest[:, column],
                nearest_in_pair=self.found.nearest_in_pair[:, column],
                weights=self.found.weights[:, column],
                hull_distance=self.found.distances[:, column],
                class_distances=to_classes[:, column],
            )
            for column in range(len(self.distinct))
        ]
        for name, measure in MEASURES.items():
            self.measures[name] = torch.stack([measure.compute(at) for at in by_layer], 1).to(self.dtype)

    def result(self, name: Any, images: int | None, settings: dict[str, Any]) -> Trace:
        """Return the trace of one of the user's sets, with its controls."""
        path = self._trace((name, None), images, settings)
        if self.sets[name, None].clean is None:
            return path
        controls = {
            kind: self._trace((of, kind), 0, settings) for of, kind in self.sets if kind and of == name
        }
        clean_ratio = controls["clean"].ratio if controls else torch.full_like(path.ratio, math.nan)
        in_class = clean_in_class(path.ratio, clean_ratio, self.sets[name, None].unperturbed)
        if controls:
            controls["noise"] = replace(controls["noise"], clean_in_class=in_class)
        return replace(path, controls=controls, clean_in_class=in_class)

    def _trace(self, name: SetName, images: int | None, settings: dict[str, Any]) -> Trace:
        one = self.sets[name]
        places = self.places[name]
        n = len(one.predicted)
        blank = torch.full((n, len(self.layers)), math.nan, dtype=self.dtype)
        measures: dict[str, Any] = {
            measure: blank.index_put((one.rows,), values[places][:, self.columns])
            for measure, values in self.measures.items()
        }
        neighbours = torch.full((n, len(self.layers), self.neighbours), NO_NEIGHBOUR)
        neighbours[one.rows] = self.found.nearest[:, :, : self.neighbours][places][:, self.columns].long()
        shown = one.shown(self.projected[name], images)
        nearest = self.found.nearest[places[shown]][:, self.columns].flatten(0, 1)
        weights = self.found.weights[places[shown]][:, self.columns].flatten(0, 1)
        projected = self.reference.combine(nearest, weights)
        return Trace(
            layers=[layer.name for layer in self.layers],
            labels=one.labels,
            predicted=one.predicted,
            traced=torch.zeros(n, dtype=torch.bool).index_fill_(0, one.rows, True),
            images=projected.view(len(shown), len(self.layers), *self.reference.shape),
            image_rows=one.rows[shown],
            neighbours=neighbours,
            settings=settings,
            **measures,
        )


def _queries(
    sets: Sequence[ExampleSet], projected: Sequence[Tensor], classes: int
) -> tuple[Queries, Sequence[Tensor]]:
    """Return the distinct traced rows of all sets, and where each set's rows are among them.

    Sets that were made from the same inputs have most of their clean controls in common.
    """
    x = torch.cat([one.examples for one in sets]).contiguous()
    pairs = torch.cat([one.pairs for one in sets])
    hulls = torch.cat(list(projected))
    contents = x.flatten(1).view(torch.uint8).numpy()
    demands = torch.cat([pairs, hulls[:, None]], 1).tolist()
    distinct: dict[tuple, tuple[int, int]] = {}  # each query's place, and its first row
    places = [0] * len(x)
    for row in _query_order(sets, classes).tolist():
        identity = hashlib.sha256(contents[row]).digest(), *demands[row]
        places[row], _ = distinct.setdefault(identity, (len(distinct), row))
    first = pairs.new_tensor([row for _, row in distinct.values()])
    by_set = pairs.new_tensor(places).split([len(one.rows) for one in sets])
    return Queries(x[first], pairs[first], hulls[first]), by_set


def _query_order(sets: Sequence[ExampleSet], classes: int) -> Tensor:
    """Sort the traced rows of all sets by their class, and then by their input. Rubbish comes first.

    Examples made from one input have much the same neighbours, so side by side they share the CPU cache.
    """
    original, predicted = torch.cat([one.pairs for one in sets]).unbind(1)
    rows = torch.cat([one.rows for one in sets])
    group = original.where(original >= 0, predicted - classes)
    return (group * max(len(one.predicted) for one in sets) + rows).argsort(stable=True)


def _require_class_sizes(reference: Reference, pairs: Tensor, k: int, classes: int) -> None:
    """Refuse a trace in which some original or predicted class has fewer than k references."""
    involved = pairs[pairs >= 0].unique()
    sizes = reference.labels.bincount(minlength=classes)[involved]
    if (sizes >= k).all():
        return
    least = int(sizes.min())
    cure = f"Pass k={least} or less, or more references." if least else "Add references of that class."
    raise AdvgeomError(
        f"k is {k}, but class {int(involved[sizes.argmin()])} has only {least} references. {cure}"
    )
