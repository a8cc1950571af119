"""Tracing examples through a model's layers (Pócoš, Bečková and Farkaš 2022)."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_labels, require_count, warn_near_chance
from advgeom.manifold.activations import Activations
from advgeom.manifold.classes import Classes
from advgeom.manifold.passes import Passes
from advgeom.manifold.reference import Reference
from advgeom.manifold.result import MEASURES, Trace
from advgeom.manifold.search import working_type
from advgeom.manifold.subjects import Subjects, gather
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier, open_classifier
from advgeom.models.layers import Layer, list_layers
from advgeom.models.outputs import Selector, decide

IMAGE_BYTES = 32 << 20  # the projected images that exist at one time


def trace(
    model: Model,
    examples: Any,
    *,
    reference: Any,
    labels: Any = None,
    clean: Any = None,
    rubbish: bool = False,
    layers: str | Iterable[str] | None = None,
    k: int = 100,
    controls: int | None = 100,
    images: int | None = 32,
    memory: int | None = None,
    output: Selector = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Any:
    """Follow misclassified examples through the layers, among the activations of `reference`.

    `reference` is (x, y), where x may be memory-mapped, or a `Dataset` or `DataLoader`.
    `examples` is an attack's result, or a batch with its original `labels` and optionally its `clean`
    inputs, or a batch of `rubbish`. A dict of these gives a dict of traces, which share their passes
    over the references. `Trace` defines the measures. They are the paper's, for all class pairs at once.

    `controls` and `images` limit, per set, the rows that get controls and that keep their projected
    images; None is all. `memory` is the bytes of activations held at a time; more saves passes. The
    default is 0.5 MB per traced example, within 0.6 to 2 GB, or more if k activations of one layer need it.
    """
    require_count("k", k)
    for option, value in (("memory", memory), ("controls", controls), ("images", images)):
        if value is not None:
            require_count(option, value, 0)
    source = Reference(reference)
    if k > len(source.labels):
        raise AdvgeomError(f"k is {k}, but there are only {len(source.labels)} references. Lower k.")
    spread = torch.arange(0, len(source.labels), math.ceil(len(source.labels) / 200))
    sample = source.take(spread)
    with open_classifier(model, sample, output=output, batch_size=batch_size, seed=seed) as net:
        # Every layer is copied, so keep passes small.
        net = net.with_batch_size(batch_size or net.default_batch_size(16))
        as_labels(source.labels, len(source.labels), net.classes, "reference y")
        chosen = list_layers(net.model, net.sample, layers)
        named = examples if isinstance(examples, Mapping) else {None: examples}
        if not named:
            raise AdvgeomError("The dict of examples is empty. Pass at least one set.")
        warn_near_chance(decide(net.logits(sample).cpu()), source.labels[spread], net.classes)
        sets: dict[tuple[Any, str | None], Subjects] = {}
        for name, value in named.items():
            sets[name, None] = subjects = gather(net, value, labels, clean, rubbish)
            sets |= {(name, kind): control for kind, control in subjects.controls(controls, seed).items()}
        survey = Survey(net, source, chosen, list(sets.values()), k, memory)
    settings = {
        "k": k,
        "references": len(source.labels),
        "seed": seed,
        "kinds": [layer.kind for layer in chosen],
    }
    traces = {key: survey.trace(i, 0 if key[1] else images, settings) for i, key in enumerate(sets)}
    results = {
        name: replace(
            traces[name, None], controls={kind: t for (of, kind), t in traces.items() if kind and of == name}
        )
        for name in named
    }
    return results if isinstance(examples, Mapping) else results[None]


class Survey:
    """All measures for the traced rows of several sets, taken together."""

    def __init__(
        self,
        net: OpenClassifier,
        source: Reference,
        layers: list[Layer],
        sets: list[Subjects],
        k: int,
        memory: int | None,
    ) -> None:
        self.source, self.layers, self.sets, self.k = source, layers, sets, k
        self.dtype = working_type(net.sample)
        firsts = {layer.origin: layer for layer in reversed(layers)}
        distinct = [layer for layer in layers if firsts[layer.origin] is layer]
        self.columns = [distinct.index(firsts[layer.origin]) for layer in layers]

        # Examples made from one input have much the same neighbours: side by side, they share the cache.
        pairs, rows = torch.cat([s.pairs for s in sets]), torch.cat([s.rows for s in sets])
        keys = pairs[:, 0].where(pairs[:, 0] >= 0, pairs[:, 1] - net.classes)
        order = (keys * max(len(s.predicted) for s in sets) + rows).argsort(stable=True)
        self.places = order.argsort().split([len(s.rows) for s in sets])
        self.pairs = pairs[order]
        self._require_class_sizes(net.classes)

        shape = len(order), len(distinct)
        self.measures = {name: torch.full(shape, math.nan, dtype=self.dtype) for name in MEASURES}
        self.nearest = torch.empty(*shape, k, dtype=torch.int32)
        self.weights = torch.empty(*shape, k, dtype=self.dtype)
        if len(order):
            activations = Activations(net, source, distinct, self.dtype)
            passes = Passes(
                activations, distinct, torch.cat([s.examples for s in sets])[order], self.pairs, k
            )
            passes.run(memory)
            self._measure_layers(passes)
            del passes
            self._measure_classes(activations)

    def trace(self, index: int, images: int | None, settings: dict[str, Any]) -> Trace:
        """The result for one set."""
        subjects, places = self.sets[index], self.places[index]
        n, shown = len(subjects.predicted), subjects.shown(images)
        blank = torch.full((n, len(self.layers)), math.nan, dtype=self.dtype)
        measures: dict[str, Any] = {
            name: blank.index_put((subjects.rows,), values[places][:, self.columns])
            for name, values in self.measures.items()
        }
        nearest, weights = (
            t[places[shown]][:, self.columns].flatten(0, 1) for t in (self.nearest, self.weights)
        )
        return Trace(
            layers=[layer.name for layer in self.layers],
            labels=subjects.labels,
            predicted=subjects.predicted,
            traced=torch.zeros(n, dtype=torch.bool).index_fill_(0, subjects.rows, True),
            images=self.source.mix(nearest, weights).view(len(shown), len(self.layers), *self.source.shape),
            image_rows=subjects.rows[shown],
            settings=settings,
            **measures,
        )

    def _require_class_sizes(self, classes: int) -> None:
        involved = self.pairs[self.pairs >= 0].unique()
        sizes = self.source.labels.bincount(minlength=classes)[involved]
        if len(sizes) and (least := int(sizes.min())) < self.k:
            label = int(involved[sizes.argmin()])
            cure = (
                f"Pass k={least} or less, or more references." if least else "Add references of that class."
            )
            raise AdvgeomError(f"k is {self.k}, but class {label} has only {least} references. {cure}")

    def _measure_layers(self, passes: Passes) -> None:
        self.nearest, self.weights = passes.nearest, passes.weights
        self.measures["distance_hull"] = passes.distances
        labels, (original, predicted) = self.source.labels, self.pairs.T[:, :, None]
        for column, nearest in enumerate(self.nearest.unbind(1)):
            in_pair = labels[passes.nearest_in_pair[:, column].where(original >= 0, 0)]
            ratio = self._share(in_pair == original)
            self.measures["ratio"][:, column] = ratio.where(original[:, 0] >= 0, math.nan)
            self.measures["share_predicted"][:, column] = self._share(labels[nearest] == predicted)

    def _share(self, marks: Tensor) -> Tensor:
        return marks.sum(1).to(self.dtype) / self.k

    def _measure_classes(self, activations: Activations) -> None:
        """Distances from projected images to the hulls of the original and the predicted class."""
        row_bytes = self.nearest.shape[1] * math.prod(self.source.shape) * self.dtype.itemsize
        parts = []
        for label in self.pairs[self.pairs >= 0].unique().tolist():
            involved = (self.pairs == label).any(1).nonzero()[:, 0]
            parts += [
                (label, rows) for rows in involved.chunk(math.ceil(len(involved) * row_bytes / IMAGE_BYTES))
            ]
        classes = Classes(self.source, self.k, self.dtype)

        def work(part: tuple[int, Tensor]) -> Tensor:
            label, rows = part
            images = self.source.mix(self.nearest[rows].flatten(0, 1), self.weights[rows].flatten(0, 1))
            return classes.distances(images, label).view(len(rows), -1).to(self.dtype)

        found = activations.chunks(work, parts, self.nearest, self.weights, title="Measuring projections")
        for (label, rows), distances in zip(parts, found, strict=True):
            for side, name in enumerate(("distance_original", "distance_predicted")):
                mine = self.pairs[rows, side] == label
                self.measures[name][rows[mine]] = distances[mine]
