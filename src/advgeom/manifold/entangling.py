"""How far examples lie among clean inputs at each layer: the third analysis of Pócoš et al. (2022)."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.validation import require_count, require_given_counts, warn_near_chance
from advgeom.manifold.activations import Activations
from advgeom.manifold.entanglement_result import CLEAN, NO_CLASS, REFERENCES, Entanglement
from advgeom.manifold.examples import BatchOptions, ExampleSet
from advgeom.manifold.maps import FEWEST_POINTS, lay_out, require_umap
from advgeom.manifold.neighbour_search import working_type
from advgeom.manifold.soft_neighbours import point_losses, require_few_points, squared_distances
from advgeom.manifold.subject import Subject, open_subject
from advgeom.models.borrowing import Model
from advgeom.models.outputs import Selector
from advgeom.runtime.runner import Runner
from advgeom.threat.constraints import Constraints

HELD_VALUES = 1 << 26  # activations that one pass over the points holds


class _Points(NamedTuple):
    """The inputs that were drawn from one set, with their rows in it and their classes."""

    x: Tensor
    rows: Tensor
    labels: Tensor
    predicted: Tensor


class _Score(NamedTuple):
    """The points that one loss is taken over, by their places among all points, and their labels in it."""

    points: Tensor
    labels: Tensor

    def terms(self, squares: Tensor) -> Tensor:
        """Return the terms of the loss. A point that is alone in its label has none."""
        shared = self.labels.bincount()[self.labels] > 1
        return point_losses(squares, self.labels)[shared]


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
        Also lay each layer out in a plane with UMAP, from the points' nearest neighbours. That needs the
        extra `maps`, and takes much longer than the scores.
    seed
        Decides which points are drawn, the maps, and the draws of a stochastic model.

    Returns
    -------
    Entanglement
        One result for all sets. A single set has the name "examples".

    Raises
    ------
    AdvgeomError
        If umap-learn is missing, a score or a map would take over 10,000 points, a layer is unknown,
        activations are not finite, or the arguments do not match.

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
        warn_near_chance(sets[REFERENCES].predicted, sets[REFERENCES].labels, subject.classifier.classes)
        x, rows, true_classes, predicted = map(torch.cat, zip(*sets.values(), strict=True))
        scores = _scores(sets)
        selections = [score.points for score in scores] + ([_mapped(len(x))] if maps else [])
        losses, layouts = [], []
        with progress("Measuring entanglement", len(subject.distinct)) as advance:
            for tables in _distance_tables(subject, x, selections):
                losses.append([score.terms(table) for score, table in zip(scores, tables, strict=False)])
                layouts += [lay_out(tables[-1], seed)] if maps else []
                advance(1)

    def by_layer(last_first: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(reversed(last_first)), 1)[:, subject.columns]

    return Entanglement(
        layers=[layer.name for layer in subject.layers],
        sets=list(sets),
        member=torch.repeat_interleave(torch.tensor([len(points.rows) for points in sets.values()])),
        rows_in_set=rows,
        labels=true_classes,
        predicted=predicted,
        losses=dict(zip(sets, map(by_layer, zip(*losses, strict=True)), strict=True)),
        coordinates=by_layer(layouts) if maps else None,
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


def _scores(sets: Mapping[Any, _Points]) -> list[_Score]:
    """Score the references, which come first, by their classes, and each set against as many of them."""
    references, *others = sets.values()
    start = len(references.rows)
    scores = [_Score(torch.arange(start), references.labels)]
    for points in others:
        first = torch.arange(min(len(points.rows), len(references.rows)))
        scores.append(
            _Score(torch.cat([start + first, first]), torch.arange(2).repeat_interleave(len(first)))
        )
        start += len(points.rows)
    return scores


def _mapped(count: int) -> Tensor:
    """Select all points for the maps."""
    if count < FEWEST_POINTS:
        raise AdvgeomError(
            f"A map needs {FEWEST_POINTS} points, but there are {count}. Pass more references."
        )
    require_few_points("A map of all references and examples", count)
    return torch.arange(count)


def _distance_tables(subject: Subject, x: Tensor, selections: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield for each distinct layer, from last to first, the squared distances within each selection of `x`.

    Squared distances add up over features, so all points share their passes however wide the layers are.
    """
    dtype = working_type(subject.classifier.sample)
    activations = Activations(
        subject.classifier, subject.reference, subject.distinct, dtype, Runner.current()
    )
    used, places = torch.cat(list(selections)).unique(return_inverse=True)
    selections = places.to(activations.device).split([len(rows) for rows in selections])
    slices = activations.slices(x if len(used) == len(x) else x[used], subject.distinct, HELD_VALUES)
    for layer, parts in groupby(slices, lambda part: part[0]):
        tables = [torch.zeros(len(rows), len(rows), dtype=dtype) for rows in selections]
        for _, values in parts:
            for table, rows in zip(tables, selections, strict=True):
                table += squared_distances(values, rows).cpu()
        if not all(table.sum().isfinite() for table in tables):
            raise AdvgeomError(f"Layer {layer.name!r} has NaN, infinite or huge values. Leave it out.")
        yield tables
