"""How far examples lie among clean inputs at each layer: the third analysis of Pócoš et al. (2022)."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.validation import require_count, require_given_counts
from advgeom.manifold.activations import Activations, width
from advgeom.manifold.buffers import Buffers
from advgeom.manifold.entanglement_result import CLEAN, NO_CLASS, REFERENCES, Entanglement
from advgeom.manifold.examples import BatchOptions, ExampleSet
from advgeom.manifold.maps import FEWEST_POINTS, LANDMARKS, MAP_NEIGHBOURS, lay_out, require_umap
from advgeom.manifold.memory_plan import total_width
from advgeom.manifold.neighbour_search import Nearest, Search, working_type
from advgeom.manifold.soft_neighbours import point_losses, require_few_points, squared_distances
from advgeom.manifold.subject import Subject, open_subject
from advgeom.models.borrowing import Model
from advgeom.models.layers import Layer
from advgeom.models.outputs import Selector
from advgeom.runtime.runner import Runner
from advgeom.threat.constraints import Constraints

HELD_VALUES = 1 << 26  # activations in one block of points, of which up to four copies exist at a time


class _Points(NamedTuple):
    """The inputs that were drawn from one set, with their rows in it and their classes."""

    x: Tensor
    rows: Tensor
    labels: Tensor
    predicted: Tensor


def entanglement(
    model: Model,
    examples: Any,
    *,
    reference: Any,
    labels: Any = None,
    clean: Any = None,
    rubbish: bool = False,
    constraints: Constraints | None = None,
    layers: str | Iterable[str] | None = None,
    references: int = 1000,
    limit: int | None = 200,
    maps: bool = False,
    output: Selector = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Entanglement:
    """Measure at each layer whether examples lie among clean inputs or apart, and optionally map them.

    A set's score is the `soft_nearest_neighbour_loss` of its examples and as many references, labelled only
    by which of the two they are. The references also get the loss of their classes. Pócoš, Bečková and Farkaš
    (2022) used this loss and UMAP to compare adversarial examples with rubbish.

    Parameters
    ----------
    model, examples, labels, clean, rubbish, constraints, layers, output, batch_size
        As in `trace`. Inputs that were wrong before the attack, and were left as they are, take no part.
    reference
        As in `trace`. It should not hold the examples' own clean inputs, beside which any example lies.
    references
        How many references are drawn.
    limit
        The most examples that are drawn from each set. None is all.
    maps
        Also lay each layer out in a plane with UMAP, from the points' exact neighbours. That needs the extra
        `maps`, and takes much longer than the scores.
    seed
        Decides which points are drawn, the maps, and the draws of a stochastic model.

    Returns
    -------
    Entanglement
        One result for all sets. A single set has the name "examples".

    Raises
    ------
    AdvgeomError
        If umap-learn is missing, a score would take over 10,000 points, a layer is unknown, activations are
        not finite, or the arguments do not match.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 40)[:, None]
    >>> model = torch.nn.Sequential(torch.nn.Identity())  # its one logit is the input
    >>> far = entanglement(model, x + 9, rubbish=True, reference=(x, (x[:, 0] > 0).long()))
    >>> far.curve("examples").mean.round().tolist()
    [0.0, 0.0]
    """
    require_count("references", references, FEWEST_POINTS)
    require_given_counts(1, limit=limit)
    if maps:
        require_umap()
    named = examples if isinstance(examples, Mapping) else {"examples": examples}
    if REFERENCES in named or CLEAN in named:
        raise AdvgeomError(f"The names {REFERENCES!r} and {CLEAN!r} are taken. Give your sets other names.")
    batch = BatchOptions(labels, clean, rubbish, constraints)
    with open_subject(
        model, named, reference, batch, layers=layers, output=output, batch_size=batch_size, seed=seed
    ) as subject:
        sets = _draw_points(subject, references, limit, seed)
        pairs = _Pairs(subject)
        with progress("Measuring entanglement", None):
            losses = {name: _losses(pairs, points, sets[REFERENCES]) for name, points in sets.items()}
        x, rows, true_classes, predicted = map(torch.cat, zip(*sets.values(), strict=True))
        coordinates = _maps(pairs, x, seed)[:, subject.columns] if maps else None
    return Entanglement(
        layers=[layer.name for layer in subject.layers],
        sets=list(sets),
        member=torch.repeat_interleave(torch.tensor([len(points.rows) for points in sets.values()])),
        rows_in_set=rows,
        labels=true_classes,
        predicted=predicted,
        losses={name: terms[:, subject.columns] for name, terms in losses.items()},
        coordinates=coordinates,
        settings={"limit": limit, "seed": seed, "kinds": [layer.kind for layer in subject.layers]},
    )


def _draw_points(subject: Subject, references: int, limit: int | None, seed: int) -> dict[Any, _Points]:
    """Draw each set's points in random order, so that the first few of any set are a random sample too."""
    rows = _random_order(len(subject.reference), seed)[:references]
    require_few_points("references", len(rows))
    x = subject.reference.take(rows).cpu()
    sets = {REFERENCES: _Points(x, rows, subject.reference.labels[rows], subject.classifier.predict(x))}
    control: dict[Any, _Points] = {}
    for name, one in subject.sets.items():
        drawn = _drawn_examples(one, seed)[:limit]
        require_few_points("limit", 2 * min(len(drawn), len(x)))
        rows = one.rows[drawn]
        labels = torch.full_like(rows, NO_CLASS) if one.labels is None else one.labels[rows]
        sets[name] = _Points(one.examples[drawn].to(x), rows, labels, one.predicted[rows])
        if one.clean is not None and len(drawn) and not control:
            clean = one.clean[drawn].to(x)
            control[CLEAN] = _Points(clean, rows, labels, subject.classifier.predict(clean))
    return sets | control


def _random_order(n: int, seed: int) -> Tensor:
    return torch.randperm(n, generator=torch.Generator().manual_seed(seed))


def _drawn_examples(one: ExampleSet, seed: int) -> Tensor:
    """Order a set's perturbed examples at random. Sets on the same inputs put the same ones first."""
    order = _random_order(len(one.predicted), seed)[one.rows].argsort()
    return order[~one.unperturbed[one.rows][order]]


class _Pairs:
    """Brings the activations of every two points together, a block at a time if a layer is wide."""

    def __init__(self, subject: Subject) -> None:
        self.layers = subject.distinct
        self.dtype = working_type(subject.classifier.sample)
        self.activations = Activations(
            subject.classifier, subject.reference, self.layers, self.dtype, Runner.current()
        )

    def groups(self, n: int) -> Iterator[list[Layer]]:
        """Yield runs of layers that can share a pass over `n` points, and over tables of their distances."""
        group: list[Layer] = []
        for layer in self.layers:
            if group and n * (total_width([*group, layer]) + n * len(group)) > HELD_VALUES:
                yield group
                group = []
            group.append(layer)
        yield group

    def blocks(self, x: Tensor, layers: list[Layer]) -> Iterator[tuple[Layer, slice, Tensor, slice, Tensor]]:
        """Yield a layer, some rows with their activations, and some columns with theirs, row by row."""
        size = math.ceil(len(x) / math.ceil(len(x) * total_width(layers) / HELD_VALUES))
        spans = [slice(start, min(start + size, len(x))) for start in range(0, len(x), size)]
        for rows in spans:
            left = self._activations(x[rows], layers)
            for columns in spans:
                right = left if columns == rows else self._activations(x[columns], layers)
                for layer in layers:
                    yield layer, rows, left[layer], columns, right[layer]

    def _activations(self, x: Tensor, layers: list[Layer]) -> dict[Layer, Tensor]:
        matrices = {layer: torch.empty(len(x), width(layer), dtype=self.dtype) for layer in layers}
        self.activations.fill(x.__getitem__, torch.arange(len(x)), matrices)
        return matrices


def _losses(pairs: _Pairs, points: _Points, references: _Points) -> Tensor:
    """Return the terms of a set's loss against as many references, or of the references' classes."""
    if points is references:
        x, labels = points.x, points.labels
    else:
        count = min(len(points.x), len(references.x))
        x = torch.cat([points.x[:count], references.x[:count]])
        labels = torch.arange(2 * count) < count
    shared = labels.long().bincount()[labels.long()] > 1
    losses = torch.empty(int(shared.sum()), len(pairs.layers), dtype=pairs.dtype)
    for group in pairs.groups(len(x)) if shared.any() else ():
        squares = {layer: losses.new_empty(len(x), len(x)) for layer in group}
        for layer, rows, left, columns, right in pairs.blocks(x, group):
            squares[layer][rows, columns] = squared_distances(left, right)
        for layer, table in squares.items():
            if not table.sum().isfinite():
                raise AdvgeomError(f"Layer {layer.name!r} has NaN, infinite or huge values. Leave it out.")
            losses[:, pairs.layers.index(layer)] = point_losses(table, labels)[shared]
    return losses


def _maps(pairs: _Pairs, x: Tensor, seed: int) -> Tensor:
    """Lay out all points at each distinct layer, as (points, layers, 2)."""
    if len(x) < FEWEST_POINTS:
        raise AdvgeomError(
            f"A map needs {FEWEST_POINTS} points, but there are {len(x)}. Pass more references."
        )
    layouts = []
    with progress("Drawing maps", None):
        for group in pairs.groups(len(x)):
            for distances, indices, to_landmarks in _neighbours(pairs, x, group).values():
                layouts.append(lay_out(Nearest(distances, indices), to_landmarks, seed))
    return torch.stack(layouts, 1)


def _neighbours(pairs: _Pairs, x: Tensor, layers: list[Layer]) -> dict[Layer, list[Tensor]]:
    """Find each point's exact neighbours with their distances, and its distances to the first few points."""
    k = min(MAP_NEIGHBOURS, len(x) - 1)
    buffers = Buffers()
    searches, to_landmarks = {}, {}
    found: dict[Layer, list[tuple[Tensor, ...]]] = {layer: [] for layer in layers}
    for layer, _, left, columns, right in pairs.blocks(x, layers):
        if columns.start == 0:
            searches[layer] = Search(left, k, buffers, name=f"Layer {layer.name!r}")
            to_landmarks[layer] = squared_distances(left, right[:LANDMARKS]).sqrt()
        searches[layer].add(right)
        if columns.stop == len(x):
            distances, indices = searches.pop(layer).finish()
            found[layer].append((distances[:, 0], indices[:, 0], to_landmarks[layer]))
    return {layer: list(map(torch.cat, zip(*parts, strict=True))) for layer, parts in found.items()}
