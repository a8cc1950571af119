"""What the explorer shows of a chosen input: pictures or features, paths and neighbours.

These take most of a page's bytes. They are added from the weakest input on, for as long as they fit.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from advgeom.report import images, words
from advgeom.report.pages import json_size
from advgeom.workflows.audit.features import Features
from advgeom.workflows.audit.inputs import AuditedInput, Example
from advgeom.workflows.audit.neighbours import Neighbour

SIDES = (96, 64, 48, 32)  # of the pictures, which step down through these while the rest would not fit
FULL_SIZE = 50  # inputs that keep the largest pictures in any case
INDISTINGUISHABLE = 4 / 255  # An example that changes no pixel of its thumbnail by more shares the clean one.
NEIGHBOURS = 3  # at each layer
NEIGHBOUR_SIDE = 48
TILES = 32  # neighbours in one picture file; with more, the browser decodes much that it does not show
MOST_FEATURES = 40  # of a clean input
MOST_CHANGES = 6  # of an example
LONGEST_NAME = 60  # letters of a neighbour's name
Extent = tuple[float, float] | None


class Pictures(TypedDict):
    """Two strips of pictures. The first begins with the clean input, and holds the examples at `tiles`."""

    examples: str
    tiles: list[int]
    perturbations: str | None


class Lines(TypedDict):
    """The clean input's features, and each example's largest changes."""

    clean: list[str]
    changes: list[list[str]]


class Detail(TypedDict):
    """One input. A path has for each layer the percentage in the original class, and the neighbours' rows."""

    pictures: Pictures | None
    lines: Lines | None
    paths: dict[str, list[list[int]]]


class Details(NamedTuple):
    """All that fitted, by the input's position or the neighbour's row.

    A neighbour has a name and a class. Its contents are lines of text, or its place in `strips`.
    """

    inputs: dict[int, Detail]
    neighbours: dict[int, tuple[str, int]]
    contents: dict[int, list[str] | list[int]]
    strips: list[str]


def details(inputs: Mapping[int, AuditedInput], extent: Extent, features: Features, room: int) -> Details:
    """Describe as many of the inputs as fit in `room` bytes, and then the contents of their neighbours."""
    found = Details({}, {}, {}, [])
    met: dict[int, Neighbour] = {}
    sides = list(SIDES)
    for position, one in inputs.items():
        detail = _detail(one, extent, features, sides[0])
        new = {neighbour.row: neighbour for neighbour in _neighbours(one) if neighbour.row not in met}
        names = {row: (words.short(item.name, LONGEST_NAME), item.label) for row, item in new.items()}
        cost = json_size({position: detail}) + json_size(names)
        if cost > room:
            break
        room -= cost
        found.inputs[position] = detail
        found.neighbours.update(names)
        met |= new
        done = len(found.inputs)
        if done >= FULL_SIZE and len(sides) > 1 and cost * (len(inputs) - done) > room:
            sides.pop(0)
    held = ((row, neighbour.content) for row, neighbour in met.items() if neighbour.content is not None)
    _add_contents(found, held, extent, features, room)
    return found


def _add_contents(
    found: Details, held: Iterator[tuple[int, Tensor]], extent: Extent, features: Features, room: int
) -> None:
    while group := dict(islice(held, TILES)):
        contents: dict[int, list[str] | list[int]]
        if extent is None:
            strips = []
            contents = {row: features.value_lines(x, MOST_FEATURES) for row, x in group.items()}
        else:
            x = torch.stack(list(group.values()))
            strips = [images.strip(images.thumbnail(x, *extent, NEIGHBOUR_SIDE))]
            contents = {row: [len(found.strips), tile, len(group)] for tile, row in enumerate(group)}
        room -= json_size(strips) + json_size(contents)
        if room < 0:
            return
        found.strips.extend(strips)
        found.contents.update(contents)


def _detail(one: AuditedInput, extent: Extent, features: Features, side: int) -> Detail:
    return Detail(
        pictures=None if extent is None or one.clean is None else _pictures(one, one.clean, extent, side),
        lines=_lines(one, features) if extent is None else None,
        paths={name: _path(example) for name, example in one.examples.items() if example.path},
    )


def _pictures(one: AuditedInput, clean: Tensor, extent: tuple[float, float], side: int) -> Pictures:
    x = torch.stack([clean, *(example.adversarial for example in one.examples.values())])
    pictures = images.thumbnail(x, *extent, side)
    differs = (pictures - pictures[0]).abs().flatten(1).amax(1) > INDISTINGUISHABLE
    tiles = (differs.cumsum(0) * differs)[1:].tolist()
    differs[0] = True
    perturbations = images.strip(images.tinted(x[1:] - clean, side), lossless=True) if tiles else None
    return Pictures(examples=images.strip(pictures[differs]), tiles=tiles, perturbations=perturbations)


def _lines(one: AuditedInput, features: Features) -> Lines:
    return Lines(
        clean=[] if one.clean is None else features.value_lines(one.clean, MOST_FEATURES),
        changes=[
            features.change_lines(example.clean, example.adversarial, MOST_CHANGES)
            for example in one.examples.values()
        ],
    )


def _path(example: Example) -> list[list[int]]:
    return [
        [round(100 * step.ratio), *(neighbour.row for neighbour in step.neighbours[:NEIGHBOURS])]
        for step in example.path
    ]


def _neighbours(one: AuditedInput) -> Iterator[Neighbour]:
    for example in one.examples.values():
        for step in example.path:
            yield from step.neighbours[:NEIGHBOURS]
