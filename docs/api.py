"""Writes api.md from the signatures and docstrings of the public names."""

import inspect
import re
import textwrap
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from types import ModuleType, SimpleNamespace

import advgeom
from advgeom.core.results import Result

PAGE = Path(__file__).with_suffix(".md")
WIDTH = 110
INTRODUCTION = """# API reference

Made from the docstrings by `make api`. A name that several packages export is described under the first.
Every result has the methods and fields of [`Result`](#result).
"""
# A subclass's version of these only fulfils what its base class describes.
UNLISTED_BASES = {"ValidInputs"}  # Their methods stand under the public classes that inherit them.
OVERRIDES = ("columns", "start", "step", "run", "forward", "extra_repr")
# Values cannot carry a docstring.
VALUES = {
    "__version__": "The version of advgeom, as text.",
    "Source": "The type of everything that `data.load` takes.",
    "ARCHITECTURES": "The function that builds each architecture, by the name that `build` takes.",
}
SECTION = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.M)


def packages():
    """List the top level, and then the packages that it exports."""
    exported = (getattr(advgeom, name) for name in advgeom.__all__)
    return [advgeom, *(thing for thing in exported if isinstance(thing, ModuleType))]


def public_names():
    """Yield the package, name and object of everything public. An object comes once, where it is first."""
    seen = set()
    for package in packages():
        for name in sorted(package.__all__, key=str.lower):
            thing = getattr(package, name)
            if not isinstance(thing, ModuleType) and id(thing) not in seen:
                seen.add(id(thing))
                yield package, name, thing


def takes_arguments(thing):
    """Say whether something is a function, or a class with a constructor of advgeom's own."""
    if not inspect.isclass(thing):
        return inspect.isfunction(thing)
    return not (issubclass(thing, Exception | SimpleNamespace) or hasattr(thing, "__members__"))


def signature(name, thing):
    """Write a call with its defaults. The types are left to the editor."""
    found = inspect.signature(thing)
    bare = [
        parameter.replace(annotation=parameter.empty, default=_printable(parameter.default))
        for parameter in found.parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{found.replace(parameters=bare, return_annotation=found.empty)}"


class _Named(str):
    __repr__ = str.__str__


def _printable(default):
    """Name a default whose `repr` holds its address, which differs from run to run."""
    if inspect.isfunction(default):
        return _Named(default.__qualname__)
    return _Named(f"{type(default).__name__}()") if type(default).__repr__ is object.__repr__ else default


def markdown(docstring):
    """Convert a NumPy-style docstring: its sections become lists, and its examples a block of code."""
    text, *sections = SECTION.split(inspect.cleandoc(docstring))
    parts = [text.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            parts.append(f"```pycon\n{body.strip()}\n```")
        elif title in ("Parameters", "Attributes", "Returns", "Yields", "Raises", "Warns"):
            parts += [f"**{title}**", "\n".join(map(_list_item, re.split(r"\n(?=\S)", body.strip())))]
        else:
            parts += [f"**{title}**", body.strip()]
    return "\n\n".join(_escaped(part) for part in parts)


def _list_item(entry):
    names, _, description = entry.partition("\n")
    return f"- `{names}`: {' '.join(description.split())}" if description else names


def _escaped(text):
    """Keep the stars and brackets of formulas from being read as emphasis or HTML."""
    if text.startswith(("```", "**")):
        return text
    code_or_mark = r"(`[^`]*`|^ {4}.*$)|([*<])"
    return re.sub(code_or_mark, lambda found: found[1] or f"\\{found[2]}", text, flags=re.M)


def members(kind):
    """Yield the name and object of each documented method and property of a class or its unlisted bases."""
    own = [kind, *(base for base in kind.__mro__[1:] if base.__name__ in UNLISTED_BASES)]
    for name in dict.fromkeys(name for one in own for name in vars(one)):
        member = getattr(kind, name, None)
        is_member = inspect.isroutine(member) or isinstance(member, property | cached_property)
        overrides = name in OVERRIDES and any(hasattr(base, name) for base in kind.__bases__)
        if is_member and member.__doc__ and not name.startswith("_") and not overrides:
            yield name, member


def head(name, thing):
    """Write what stands above a docstring: the fields of a result, or else the signature."""
    if inspect.isclass(thing) and issubclass(thing, Result):
        own = [field.name for field in fields(thing) if field.name not in ("settings", "versions")]
        text = f"fields: {', '.join(own)}" if own else ""
    else:
        text = signature(name, thing) if takes_arguments(thing) else ""
    wrapped = textwrap.fill(text, WIDTH, subsequent_indent="    ", break_on_hyphens=False)
    return f"```text\n{wrapped}\n```" if text else ""


def entry(name, thing):
    """Describe one public name, with the members of a class."""
    if not (inspect.isfunction(thing) or inspect.isclass(thing)):
        return f"### `{name}`\n\n{VALUES[name]}\n"
    parts = [f"### {name}", head(name, thing), markdown(thing.__doc__)]
    for short, member in members(thing) if inspect.isclass(thing) else ():
        title = signature(short, member) if callable(member) else short
        parts += [f"#### `{name}.{title}`", markdown(member.__doc__)]
    return "\n\n".join(filter(None, parts)) + "\n"


def page():
    """Write the whole reference."""
    names = list(public_names())
    parts = [INTRODUCTION]
    for package in packages():
        exported = [name for name in package.__all__ if not isinstance(getattr(package, name), ModuleType)]
        listed = ", ".join(f"`{name}`" for name in sorted(exported, key=str.lower))
        parts.append(f"## {package.__name__}\n\n{textwrap.fill(f'Exports {listed}.', WIDTH)}\n")
        parts += [entry(name, thing) for home, name, thing in names if home is package]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
