"""How an audit was called, so that its report can give commands that run on the same model and data."""

import csv
import inspect
import io
import math
import os
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from advgeom.attacks import Spatial
from advgeom.core.results import Result
from advgeom.data import ColumnRules
from advgeom.report.words import exactly
from advgeom.threat.norms import NAMES

# A later command must not write over the run that suggests it, and `png` needs `out`. In place of `time`
# it gets the sizes that were planned.
FORGOTTEN = ("out", "overwrite", "name", "png", "time")
POSITIONAL = ("model", "data")
PATHS = ("model", "data", "weights", "twin", "surrogate", "classes", "mask")
HOME = "~/"
ELSEWHERE = "path/to/"  # stands for folders that the reader of a command has to fill in
PYTHON_ONLY = "channel_axis"  # the one argument that has no option


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Call(Result):
    """The arguments of a call that differ from their defaults.

    Attributes
    ----------
    values
        The arguments that are text, numbers, or lists or dicts of those.
    rules
        The same for the fields of a `ColumnRules` that was passed as `constraints`.
    objects
        The names of the other arguments, such as a module or a tensor. Only Python can pass those again.
    """

    values: dict[str, Any] = field(default_factory=dict)
    rules: dict[str, Any] = field(default_factory=dict)
    objects: list[str] = field(default_factory=lambda: list(POSITIONAL))

    @staticmethod
    def of(function: Callable[..., Any], arguments: Mapping[str, Any]) -> "Call":
        """Record the `arguments` with which `function` was called."""
        values, rules, objects = {}, {}, []
        for name, parameter in inspect.signature(function).parameters.items():
            value = arguments[name]
            if name == "spatial" and value is True:  # Its option takes the limits.
                value = Spatial.degrees, Spatial.pixels
            if name in FORGOTTEN:
                continue
            if isinstance(value, ColumnRules):
                usual = asdict(ColumnRules())
                rules = {rule: given for rule, given in asdict(value).items() if given != usual[rule]}
            elif not _is_plain(value):
                objects.append(name)
            elif value != parameter.default:
                values[name] = (
                    _relative(value) if name in PATHS and isinstance(value, str | os.PathLike) else value
                )
        return Call(values=values, rules=rules, objects=objects)

    def only(self, names: Collection[str]) -> "Call":
        """Keep the model, the data, the rules and the arguments with these names."""
        kept = {*POSITIONAL, *names}
        values = {name: value for name, value in self.values.items() if name in kept}
        return replace(self, values=values, objects=[name for name in self.objects if name in kept])

    def changed(self, **values: Any) -> "Call":
        """Add or replace some arguments."""
        objects = [name for name in self.objects if name not in values]
        return replace(self, values=self.values | values, objects=objects)

    def fixing(self, column: str) -> "Call":
        """Add the rule that a column never changes."""
        return replace(self, rules=self.rules | {"fixed": (*self.rules.get("fixed", ()), column)})

    @property
    def fits_a_shell(self) -> bool:
        """Whether the command line can express every argument."""
        items = [item for value in self.values.values() if isinstance(value, list | tuple) for item in value]
        has_comma = any("," in str(item) for item in items)
        has_two_bounds = "bounds" in self.values and "bounds" in self.rules
        has_thresholds = isinstance(self.values.get("threshold"), list | tuple)
        is_inexpressible = has_comma or has_two_bounds or has_thresholds or PYTHON_ONLY in self.values
        return not (self.objects or is_inexpressible)

    def in_shell(self, command: str) -> str:
        """Write the call as a line for a POSIX shell."""
        words = ["advgeom", command, self.values["model"]]
        for name, value in self.values.items():
            if isinstance(value, bool):
                words.append(_option(name if value else f"no_{name}"))
            elif name != "model":
                words += [_option(name), _word(name, value)]
        return " ".join(map(_quoted, [*words, *_rule_words(self.rules)]))

    def in_python(self, function: str) -> str:
        """Write the call as a Python expression. An object stands under the name of its parameter."""
        written = {name: _literal(value) for name, value in self.values.items()}
        written |= {name: name for name in self.objects}
        if self.rules:
            rules = ", ".join(f"{rule}={_literal(value)}" for rule, value in self.rules.items())
            written["constraints"] = f"advgeom.ColumnRules({rules})"
        positional = [written.pop(name) for name in POSITIONAL]
        keywords = [f"{name}={text}" for name, text in written.items()]
        return f"advgeom.{function}({', '.join(positional + keywords)})"

    def summary(self) -> dict[str, Any]:
        """Return the arguments that are plain values."""
        return self.values


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_plain([*value, *value.values()])
    if isinstance(value, list | tuple):
        return all(isinstance(item, str | int | float) for item in value)
    return value is None or isinstance(value, str | int | float | os.PathLike)


def _relative(name: str | os.PathLike[str]) -> str:
    """Write a path without the folders above the current or the home folder, since reports get mailed.

    Those folders name people and projects. A file that lies in neither keeps only its own name.
    """
    path = Path(name)
    if not path.is_absolute():
        return os.fspath(name)
    home, here = Path.home(), Path.cwd()
    # Seen from a folder above it, the way to the home folder spells out its name.
    if path.is_relative_to(home) and not (here.is_relative_to(home) and path.is_relative_to(here)):
        return f"{HOME}{path.relative_to(home).as_posix()}"
    if path.is_relative_to(here) and here != here.parent:
        return str(path.relative_to(here))
    return f"{ELSEWHERE}{path.name}"


def _quoted(word: str) -> str:
    """Quote a word for the shell, but let the shell expand a home folder at its start."""
    return HOME + shlex.quote(word.removeprefix(HOME)) if word.startswith(HOME) else shlex.quote(word)


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _word(name: str, value: Any) -> str:
    if name == "norm":
        return NAMES[value]
    if isinstance(value, dict):
        return ",".join(f"{key}={_word(name, item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ",".join(_word(name, item) for item in value)
    if isinstance(value, float):
        return exactly(value)
    return "none" if value is None else str(value)


def _rule_words(rules: Mapping[str, Any]) -> Iterator[str]:
    for rule, value in rules.items():
        if rule == "defaults":
            yield "--no-default-rules"
            continue
        if rule == "bounds":
            ranges = {
                name: ["" if end is None else exactly(end) for end in ends] for name, ends in value.items()
            }
            value = [f"{name}={low}:{high}" for name, (low, high) in ranges.items()]
        elif rule == "scale":
            value = [f"{name}={exactly(unit)}" for name, unit in value.items()]
        for names in value if rule in ("one_hot", "at_most_one") else [value]:
            yield from (_option(rule), _csv_line(names))


def _csv_line(cells: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(cells)
    return line.getvalue()


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float):
        return exactly(value) if math.isfinite(value) else f'float("{value}")'
    return repr(value)
