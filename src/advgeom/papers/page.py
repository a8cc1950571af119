"""The report on a reproduced paper."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from advgeom.papers.paiton2020 import figures as selectivity
from advgeom.papers.pocos2022 import figures as proximity
from advgeom.papers.result import Reproduction
from advgeom.report import canvas, words
from advgeom.report.findings import Finding
from advgeom.report.pages import render

PAPERS: dict[str, Any] = {"proximity": proximity, "selectivity": selectivity}


def plot(result: Reproduction, **where: Any) -> Figure:
    """Draw a few of the paper's figures side by side."""
    drawings = PAPERS[result.paper].headline(result.measurements)
    return canvas.sheet(drawings, columns=len(drawings), **where)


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
        sections=paper.sections(result.measurements),
    )


def verdicts(result: Reproduction) -> list[Finding]:
    """State each claim with its verdict, and name the cases that fail it."""
    found = []
    for name, claim in result.claims.items():
        cases = result.cases[name]
        failed = [case["name"] for case in cases if not case["holds"]]
        detail = f"It held in {len(cases) - len(failed)} of {len(cases)} cases"
        detail += f", but not in: {'; '.join(failed)}." if 0 < len(failed) < len(cases) else "."
        found.append(Finding(f"{claim}: {result.verdict(name)}.", detail, name))
    return found


def _cell(column: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if column.endswith("%") else words.size(value)
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else value
