"""Writes api.md from the signatures and docstrings of the public names."""

import inspect
import textwrap
from dataclasses import fields
from pathlib import Path
from types import ModuleType, SimpleNamespace

import advgeom
from advgeom.core.results import Result

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """# API reference

Made from the docstrings by `make api`.
Every result has `save`, `plot`, `rows` and `summary`, and records its `settings` and `versions`.
"""


def signature(name, thing):
    found = inspect.signature(thing)
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in found.parameters.values()
        if parameter.name != "self"
    ]
    text = f"{name}{found.replace(parameters=bare, return_annotation=found.empty)}"
    return textwrap.fill(text, 110, subsequent_indent="    ", break_on_hyphens=False)


def members(kind):
    """The documented methods and properties that a class defines itself."""
    for name in vars(kind):
        member = getattr(kind, name, None)
        if name.startswith("_") or not (inspect.isroutine(member) or inspect.isdatadescriptor(member)):
            continue
        if member.__doc__ and name not in ("columns", "start", "step"):
            title = signature(name, member) if callable(member) else name
            yield f"- `{' '.join(title.split())}`: {' '.join(member.__doc__.split())}"


def entry(name, thing):
    if inspect.isclass(thing) and issubclass(thing, Result):
        own = [field.name for field in fields(thing) if field.name not in ("settings", "versions")]
        head = textwrap.fill(f"fields: {', '.join(own)}", 110, subsequent_indent="    ")
    elif hasattr(thing, "__members__"):
        head = textwrap.fill(", ".join(thing.__members__), 110)
    else:
        head = (
            ""
            if inspect.isclass(thing) and issubclass(thing, Exception | SimpleNamespace)
            else signature(name, thing)
        )
    text = "\n\n".join(filter(None, [head, inspect.cleandoc(thing.__doc__ or "")]))
    listed = "\n".join(members(thing)) if inspect.isclass(thing) else ""
    return f"### {name}\n\n```text\n{text}\n```\n" + (f"\n{listed}\n" if listed else "")


def page():
    parts, seen = [INTRODUCTION], []
    packages = [thing for name in advgeom.__all__ if isinstance(thing := getattr(advgeom, name), ModuleType)]
    for package in [advgeom, *packages]:
        parts.append(f"## {package.__name__}\n")
        for name in sorted(package.__all__, key=str.lower):
            thing = getattr(package, name)
            if (inspect.isfunction(thing) or inspect.isclass(thing)) and thing not in seen:
                seen.append(thing)
                parts.append(entry(name, thing))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
