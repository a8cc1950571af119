"""A result in plain words: what every page begins with, and what a notebook shows."""

import html
from typing import NamedTuple


class Finding(NamedTuple):
    claim: str
    detail: str
    section: str  # where the page shows the evidence


def as_html(result: object, found: list[Finding]) -> str:
    """A result and its findings, for a notebook."""
    items = "".join(f"<li><b>{html.escape(f.claim)}</b> {html.escape(f.detail)}</li>" for f in found)
    return f"<p>{html.escape(repr(result))}</p><ul>{items}</ul>"
