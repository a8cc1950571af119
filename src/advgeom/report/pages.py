"""Filling templates. Every page extends templates/base.html."""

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
    """Fill a template, which can include those beside it and the shared ones in templates/."""
    loader = jinja2.FileSystemLoader([template.parent, SHARED])
    return _templates.overlay(loader=loader).get_template(template.name).render(**values)
