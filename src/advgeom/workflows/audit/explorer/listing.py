"""Which inputs the explorer lists, and their rows in its table."""

import math
from typing import NamedTuple

import torch

from advgeom.report import words
from advgeom.workflows.audit.inputs import AuditedInput, Example
from advgeom.workflows.audit.result import Audit

MOST_INPUTS = 1000  # that a page lists, so that it stays small and answers at once
# Of a larger audit, the page lists this many of the weakest inputs, and a sample fills the other places.
WEAKEST = 600
MOST_MISCLASSIFIED = 200  # among those weakest; they have no examples, and must not crowd out those that do
LONGEST_NAME = 160  # letters of a file's name
DIGITS = 3  # of a distance


class ExampleRow(NamedTuple):
    """An `Example` as the page holds it. `crossing` is -1 if it never crosses, and None if it is untraced."""

    predicted: int
    confidence: str | None
    crossing: int | None
    distances: list[float | None] | str  # in the order of `words.NORMS`, or the rotation and shift in words


class InputRow(NamedTuple):
    """An `AuditedInput` as the page holds it. None stands for an infinite distance."""

    position: int
    name: str
    label: int
    predicted: int
    distances: list[float | None]
    radius: str | None
    examples: dict[str, ExampleRow]


class Listing(NamedTuple):
    """The listed inputs by position in the audit, weakest first, and a sentence if some are missing."""

    inputs: dict[int, AuditedInput]
    note: str


def listing(audit: Audit, norm: str) -> Listing:
    """Choose the inputs to list: all of them, or else the weakest in a norm and a sample of the others."""
    order = audit.audited.distances[norm].argsort(stable=True)
    note = ""
    if len(order) > MOST_INPUTS:
        wrong = (audit.predicted != audit.labels)[order]
        eligible = ~wrong | (wrong.cumsum(0) <= MOST_MISCLASSIFIED)
        chosen = eligible & (eligible.cumsum(0) <= WEAKEST)
        misclassified, weak = int((chosen & wrong).sum()), int((chosen & ~wrong).sum())
        others = (~chosen).nonzero()[:, 0]
        shuffled = torch.randperm(len(others), generator=torch.Generator().manual_seed(0))
        sample = others[shuffled[: MOST_INPUTS - misclassified - weak]]
        chosen[sample] = True
        order = order[chosen]
        note = (
            f"To keep this file small, it lists {MOST_INPUTS:,} of the {len(audit):,} audited inputs: "
            f"{misclassified:,} of the {int(wrong.sum()):,} that are misclassified, the {weak:,} weakest "
            f"others in {words.NORMS[norm]}, and a random sample of {len(sample):,} from the rest. Every "
            "accuracy and count outside this table comes from all audited inputs."
        )
    return Listing({position: audit.audited[position] for position in order.tolist()}, note)


def input_row(position: int, one: AuditedInput) -> InputRow:
    """Round an input's facts for the page."""
    return InputRow(
        position=position,
        name=words.short(one.name, LONGEST_NAME),
        label=one.label,
        predicted=one.predicted,
        distances=_rounded(one.distances),
        radius=None if one.radius is None else words.size_below(one.radius),
        examples={name: _example_row(example) for name, example in one.examples.items()},
    )


def _example_row(example: Example) -> ExampleRow:
    crossing = -1 if example.path and example.crossing is None else example.crossing
    distances = example.motion or _rounded(example.distances)
    confidence = None if example.confidence is None else words.percent(example.confidence)
    return ExampleRow(example.predicted, confidence, crossing, distances)


def _rounded(distances: dict[str, float]) -> list[float | None]:
    """Round distances, but keep a count of changed features whole."""
    values = [distances[norm] for norm in words.NORMS]
    return [
        None
        if not math.isfinite(value)
        else int(value)
        if value.is_integer()
        else float(f"{value:.{DIGITS}g}")
        for value in values
    ]
