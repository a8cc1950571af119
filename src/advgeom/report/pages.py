"""Filling templates. Every page extends templates/base.html."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from jinja2.utils import htmlsafe_json_dumps

from advgeom.report import words

SHARED = Path(__file__).with_name("templates")
_templates = jinja2.Environment(
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "percent": words.percent,
    "decimals": words.decimals,
    "duration": words.duration,
    "size": words.size,
    "short": words.short,
    "named": words.title,
    "thousands": "{:,}".format,
}


def render(template: Path, scripts: Sequence[Path] = (), **values: Any) -> str:
    """Fill a Jinja template, escaping every value.

    Parameters
    ----------
    template
        The file. It can extend and include those beside it, and the shared ones in templates/.
    scripts
        JavaScript files to inline, in order. The page's Content-Security-Policy lets only these run.
    **values
        What the template's names stand for.

    Returns
    -------
    str
        The page.
    """
    sources = [script.read_text("utf-8") for script in scripts]
    by_hash = {base64.b64encode(hashlib.sha256(text.encode()).digest()).decode(): text for text in sources}
    return _beside(template.parent).get_template(template.name).render(scripts=by_hash, **values)


@cache
def _beside(folder: Path) -> jinja2.Environment:
    """Return the templates of a folder and the shared ones, which are then compiled only once."""
    return _templates.overlay(loader=jinja2.FileSystemLoader([folder, SHARED]))


def as_json(value: Any) -> str:
    """Write a value as compact JSON that can stand inside a script element, whatever text it holds."""
    return htmlsafe_json_dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)


def json_size(value: Any) -> int:
    """Return how many bytes `as_json` adds to a page for a value."""
    return len(as_json(value).encode())


def data_url(content: bytes, media_type: str) -> str:
    """Embed a file in an address, so that a page needs nothing beside it."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
