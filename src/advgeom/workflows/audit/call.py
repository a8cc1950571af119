"""How an audit was called, so that its report can give commands that run on the same model and data."""

import inspect
import math
import os
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from advgeom.core.results import Result
from advgeom.threat.norms import NAMES

FORGOTTEN = ("out", "overwrite", "name")  # a later command must not write over the run that suggests it
POSITIONAL = ("model", "data")
PYTHON_ONLY = ("channel_axis",)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Call(Result):
    """The arguments of a call that differ from their defaults.

    Attributes
    ----------
    values
        The arguments that are text, numbers or lists of those.
    objects
        The names of the others, such as a module or a tensor. Only Python can pass those again.
    """

    values: dict[str, Any]
    objects: list[str]

    @staticmethod
    def of(function: Callable[..., Any], arguments: Mapping[str, Any]) -> "Call":
        """Record the `arguments` with which `function` was called."""
        values, objects = {}, []
        for name, parameter in inspect.signature(function).parameters.items():
            if name in FORGOTTEN:
                continue
            value = arguments[name]
            if not _is_plain(value):
                objects.append(name)
            elif value != parameter.default:
                values[name] = _without_working_folder(value)
        return Call(values=values, objects=objects)

    def only(self, names: Collection[str]) -> "Call":
        """Keep the model, the data and the arguments with these names."""
        kept = {*POSITIONAL, *names}
        values = {name: value for name, value in self.values.items() if name in kept}
        return replace(self, values=values, objects=[name for name in self.objects if name in kept])

    def changed(self, **values: Any) -> "Call":
        """Add or replace some arguments."""
        objects = [name for name in self.objects if name not in values]
        return replace(self, values=self.values | values, objects=objects)

    @property
    def fits_a_shell(self) -> bool:
        """Whether the command line can express every argument."""
        items = [item for value in self.values.values() if isinstance(value, list | tuple) for item in value]
        has_comma = any("," in str(item) for item in items)
        return not (self.objects or has_comma or self.values.keys() & PYTHON_ONLY)

    def in_shell(self, command: str) -> str:
        """Write the call as a line for a POSIX shell."""
        words = ["advgeom", command, self.values["model"]]
        for name, value in self.values.items():
            if name != "model":
                option = f"--{name.replace('_', '-')}"
                words += [option] if value is True else [option, _word(name, value)]
        return shlex.join(words)

    def in_python(self, function: str) -> str:
        """Write the call as a Python expression. An object stands under the name of its parameter."""
        written = {name: _literal(value) for name, value in self.values.items()}
        written |= {name: name for name in self.objects}
        positional = [written.pop(name) for name in POSITIONAL]
        keywords = [f"{name}={text}" for name, text in written.items()]
        return f"advgeom.{function}({', '.join(positional + keywords)})"

    def written(self, command: str) -> str:
        """Write the call for a shell if that can express it, and otherwise for Python."""
        return self.in_shell(command) if self.fits_a_shell else self.in_python(command)

    def summary(self) -> dict[str, Any]:
        return self.values


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, str | int | float) for item in value)
    return value is None or isinstance(value, str | int | float | os.PathLike)


def _without_working_folder(value: Any) -> Any:
    """Shorten a path to what the command needs, since reports get mailed and folders name their owners."""
    if not isinstance(value, str | os.PathLike):
        return value
    return os.fspath(value).removeprefix(f"{Path.cwd()}{os.sep}")


def _word(name: str, value: Any) -> str:
    if name == "norm":
        return NAMES[value]
    if isinstance(value, list | tuple):
        return ",".join(_word(name, item) for item in value)
    if isinstance(value, float):
        return _number(value)
    return "none" if value is None else str(value)


def _literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float):
        return _number(value) if math.isfinite(value) else f'float("{value}")'
    return repr(value)


def _number(value: float) -> str:
    """Write a number so that it reads back the same: as k/255 if it is that, as budgets for images are."""
    decimal = repr(float(value)).removesuffix(".0")
    if not math.isfinite(value):
        return decimal
    fraction = f"{round(value * 255)}/255"
    return fraction if round(value * 255) / 255 == value and len(fraction) < len(decimal) else decimal
