"""Filling templates. Every page extends templates/base.html."""

from typing import Any

import jinja2

from advgeom.report import words

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("advgeom.report"),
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


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(**values)
