"""The budget slider. `Audit.unfooled` judges each of its stops, so it cannot disagree with the library."""

from collections import Counter, defaultdict
from typing import NamedTuple, TypedDict

import torch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from advgeom.attacks.result import median
from advgeom.report import canvas, words
from advgeom.report.intervals import share_interval
from advgeom.threat.norms import NAMES, NORMS
from advgeom.workflows.audit.findings import has_unit_pixels, main_attack, meaning
from advgeom.workflows.audit.result import Audit

STEPS = 200  # at most, between evenly spaced stops: about one for every few pixels of the slider
MOST_COUNTS = 40_000  # in one norm's table of classes; with very many inputs and classes, steps get fewer
REACH = 0.99  # the share of the examples that the slider reaches, so that a few far ones do not stretch it

# For each class, how many of its inputs outlast exactly so many stops: {class: {stops: inputs}}.
Survival = dict[int, dict[int, int]]


class Stop(NamedTuple):
    """One budget. `unknown` counts the inputs that stand there with neither an example nor a proof."""

    budget: float
    label: str
    unfooled: int
    proven: int
    unknown: int
    accuracy: str
    interval: str


class Slider(TypedDict):
    """All stops in one norm. `proven` is None unless the proofs are in that norm."""

    title: str
    meaning: str
    colour: str
    stops: list[Stop]
    start: int
    unfooled: Survival
    proven: Survival | None


class ClassRow(NamedTuple):
    """One class's audited inputs: all, the correct ones, and those that stand at the slider's first stop."""

    label: int
    inputs: int
    right: int
    unfooled: int
    proven: int


def sliders(audit: Audit) -> dict[str, Slider]:
    """Make a slider for each norm that was attacked, with that of the budget or the main attack first."""
    first = audit.standard or main_attack(audit)
    norms = dict.fromkeys(NAMES[adv.norm] for adv in (first, *audit.attacks.values()))
    return {norm: _slider(audit, norm) for norm in norms}


def class_rows(audit: Audit, slider: Slider) -> list[ClassRow]:
    """Count each class's inputs at the stop where a slider starts."""
    right = Counter(audit.labels[audit.predicted == audit.labels].tolist())

    def standing(survival: Survival | None, label: int) -> int:
        return sum(n for stops, n in survival[label].items() if stops > slider["start"]) if survival else 0

    return [
        ClassRow(
            label, n, right[label], standing(slider["unfooled"], label), standing(slider["proven"], label)
        )
        for label, n in sorted(Counter(audit.labels.tolist()).items())
    ]


def _slider(audit: Audit, norm: str) -> Slider:
    distances = audit.audited.distances[norm]
    found = distances[distances.isfinite() & (distances > 0)]
    measured = audit.budgets if audit.standard and NAMES[audit.standard.norm] == norm else ()
    budgets = sorted({0.0, *measured, *_round_budgets(audit, norm, found, measured)})
    opening = measured[-1] if measured else median(found) if len(found) else 0

    at = torch.tensor(budgets, dtype=torch.float64)
    unfooled = audit.unfooled(at, NORMS[norm])
    proofs = audit.certificate if audit.certificate and NAMES[audit.certificate.norm] == norm else None
    proven = unfooled & (False if proofs is None else proofs.verified_within(at))
    unknown = distances.isinf() & ~proven
    counts = torch.stack([unfooled.sum(1), proven.sum(1), unknown.sum(1)], 1).tolist()
    return Slider(
        title=words.NORMS[norm],
        meaning=meaning(audit, norm),
        colour=canvas.COLOURS[norm],
        stops=[_stop(budget, len(audit), *row) for budget, row in zip(budgets, counts, strict=True)],
        start=int((at - opening).abs().argmin()),
        unfooled=_survival(audit.labels, unfooled),
        proven=None if proofs is None else _survival(audit.labels, proven),
    )


def _round_budgets(audit: Audit, norm: str, found: Tensor, measured: tuple[float, ...]) -> list[float]:
    """Choose round budgets up to the far examples.

    There are none in a norm that only `Standard` attacked, as its examples say little about other budgets.
    """
    if not len(found) or all(NAMES[adv.norm] != norm for adv in audit.attacks.values()):
        return []
    end = 1.1 * max([float(found.quantile(REACH)), *measured])
    steps = STEPS
    if len(audit) > MOST_COUNTS:
        steps = max(2, min(STEPS, MOST_COUNTS // len(audit.labels.unique())))
    ticks = MaxNLocator(steps, steps=[1, 2, 5, 10], integer=norm == "l0", min_n_ticks=1).tick_values(0, end)
    budgets = [float(f"{tick:.6g}") for tick in ticks if tick > 0]
    if norm == "linf" and has_unit_pixels(audit):
        budgets += [level / 255 for level in range(1, min(int(255 * end), steps) + 1)]
    return budgets


def _stop(budget: float, inputs: int, unfooled: int, proven: int, unknown: int) -> Stop:
    accuracy = share_interval(unfooled, inputs)
    texts = words.percent(accuracy.value), words.interval(accuracy)
    return Stop(budget, words.exactly(budget), unfooled, proven, unknown, *texts)


def _survival(labels: Tensor, standing: Tensor) -> Survival:
    """Compress a (stops, inputs) mask, in which an input that has fallen stays down."""
    survival: Survival = defaultdict(dict)
    for (label, stops), inputs in Counter(
        zip(labels.tolist(), standing.sum(0).tolist(), strict=True)
    ).items():
        survival[label][stops] = inputs
    return dict(survival)
