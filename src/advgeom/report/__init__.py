"""The parts from which results draw their figures and pages. Nothing here knows a result's type."""

from advgeom.core.results import Result

__all__ = ["page"]


def page(result: Result) -> str:
    """Write a result's report as one self-contained HTML page.

    Parameters
    ----------
    result
        The result of a workflow, fresh or from `advgeom.load`.

    Returns
    -------
    str
        The page, which makes no network request, and can be read without scripts.

    Raises
    ------
    AdvgeomError
        If this kind of result has no page.
    """
    return result.page()
