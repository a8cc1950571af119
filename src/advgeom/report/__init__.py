"""Figures and HTML pages, drawn from results alone. Nothing here runs a model."""

from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.report import (
    attack_figures,
    audit_page,
    canvas,
    check_figures,
    compare_page,
    neurons_page,
    papers,
    response_figures,
    trace_figures,
)

__all__ = ["page", "plot"]

# By the name of the result's class, because some results are defined above this package.
PLOTS: dict[str, Callable[..., Figure]] = {
    "Adversarial": attack_figures.plot,
    "AttackPaths": response_figures.plot_paths,
    "Audit": audit_page.plot,
    "Boundary": response_figures.plot_boundary,
    "Calibration": check_figures.plot_calibration,
    "Check": check_figures.plot_check,
    "Comparison": compare_page.plot,
    "Curvature": response_figures.plot_curvature,
    "Neurons": neurons_page.plot,
    "PrincipalCurvatures": response_figures.plot_principal,
    "Reproduction": papers.plot,
    "Selectivity": response_figures.plot_selectivity,
    "Trace": trace_figures.plot,
}
PAGES: dict[str, Callable[[Any], str]] = {
    "Audit": audit_page.page,
    "Comparison": compare_page.page,
    "Neurons": neurons_page.page,
    "Reproduction": papers.page,
}


def plot(result: Result, **options: Any) -> Figure:
    """The main figure of any result."""
    return _draw(PLOTS, "figure", result, **options)


def page(result: Result) -> str:
    """One self-contained HTML page."""
    return _draw(PAGES, "page", result)


def _draw(table: dict[str, Any], what: str, result: Result, **options: Any) -> Any:
    if (kind := type(result).__name__) not in table:
        raise AdvgeomError(f"There is no {what} for a {kind}. Pass one of: {', '.join(table)}.")
    with matplotlib.rc_context(canvas.STYLE):
        return table[kind](result, **options)
