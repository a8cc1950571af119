"""Filling templates. Every page extends templates/base.html."""

import base64
from pathlib import Path
from typing import Any

import jinja2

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
    "size": words.size,
    "short": words.short,
    "named": words.title,
    "thousands": "{:,}".format,
}


def render(template: Path, **values: Any) -> str:
    """Fill a Jinja template, escaping every value.

    Parameters
    ----------
    template
        The file. It can extend and include those beside it, and the shared ones in templates/.
    **values
        What the template's names stand for.

    Returns
    -------
    str
        The page.
    """
    loader = jinja2.FileSystemLoader([template.parent, SHARED])
    return _templates.overlay(loader=loader).get_template(template.name).render(**values)


def data_url(content: bytes, media_type: str) -> str:
    """Embed a file in an address, so that a page needs nothing beside it."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
