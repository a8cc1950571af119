"""The report on a reproduced paper."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from advgeom.papers.paiton2020 import figures as selectivity
from advgeom.papers.pocos2022 import figures as proximity
from advgeom.papers.result import Reproduction, is_settled
from advgeom.report import canvas, words
from advgeom.report.findings import Finding
from advgeom.report.pages import render

PAPERS: dict[str, Any] = {"proximity": proximity, "selectivity": selectivity}
WIDEST_PLOT = 3  # panels


def plot(result: Reproduction, **where: Any) -> Figure:
    """Draw a few of the paper's figures side by side."""
    drawings = PAPERS[result.paper].headline(_by_part(result))
    return canvas.sheet(drawings, columns=min(len(drawings), WIDEST_PLOT), **where)


@canvas.styled
def page(result: Reproduction) -> str:
    """Write the whole report as HTML."""
    paper = PAPERS[result.paper]
    tables = {
        name: [{column: _cell(column, value) for column, value in row.items()} for row in rows]
        for name, rows in result.tables.items()
    }
    return render(
        Path(__file__).with_name("reproduction.html"),
        result=result,
        paper=paper,
        verdicts=verdicts(result),
        tables=tables,
        sections=paper.sections(_by_part(result)),
    )


def verdicts(result: Reproduction) -> list[Finding]:
    """State each claim with its conclusion, and say how each of its cases came out."""
    found = []
    for name, claim in result.claims.items():
        alike: dict[str, list[str]] = {}
        for case, held in result.outcomes(name).items():
            alike.setdefault(_outcome(held), []).append(case)
        detail = " ".join(f"{outcome}: {'; '.join(cases)}." for outcome, cases in alike.items())
        found.append(Finding(f"{claim}: {result.conclusion(name)}.", detail, name))
    return found


def _outcome(held: list[bool]) -> str:
    """Say in a few words how one case came out over its training seeds."""
    if len(set(held)) > 1:
        return f"Held with {sum(held)} of {len(held)} seeds"
    outcome = "Held" if held[0] else "Failed"
    if is_settled(held):
        return f"{outcome} with all {len(held)} seeds"
    return f"{outcome} with {'both seeds' if len(held) > 1 else 'the one seed'} tried"


def _by_part(result: Reproduction) -> dict[str, list[Any]]:
    """Return the measurements by part and seed, also those of a file from version 0.1.0."""
    if "parts" in result.settings:
        return result.measurements
    return PAPERS[result.paper].by_part(result.measurements)


def _cell(column: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if column.endswith("%") else words.size(value)
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else value
