"""A result in plain words: what every page begins with, and what a notebook shows."""

import html
from typing import NamedTuple


class Finding(NamedTuple):
    """A claim, the numbers behind it, and the id of the page's section that shows the evidence."""

    claim: str
    detail: str
    section: str


def as_html(result: object, found: list[Finding]) -> str:
    """Show a result and its findings in a notebook."""
    items = "".join(f"<li><b>{html.escape(f.claim)}</b> {html.escape(f.detail)}</li>" for f in found)
    return f"<p>{html.escape(repr(result))}</p><ul>{items}</ul>"
