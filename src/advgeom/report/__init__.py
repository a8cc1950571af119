"""The parts from which results draw their figures and pages. Nothing here knows a result's type."""

from advgeom.core.results import Result

__all__ = ["page"]


def page(result: Result) -> str:
    """Write a result's report as one self-contained HTML page."""
    return result.page()
