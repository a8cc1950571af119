"""What a script needs of a command: a config file, JSON on standard output, and an exit code."""

import sys
import tomllib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import advgeom
from advgeom.cli import options, terminal

FELL_SHORT = 3  # the exit code of a run that finished and missed a threshold
R = TypeVar("R")


def _read_config(context: typer.Context, file: Path | None) -> None:
    """Make the file's values the defaults: those at its top level, and over them those under [COMMAND]."""
    if file is None:
        return
    try:
        content = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise typer.BadParameter(f"{file} cannot be read as TOML ({error}).") from error
    commands = getattr(context.find_root().command, "commands", {})
    tables = {key: value for key, value in content.items() if key in commands and isinstance(value, dict)}
    top_level = {key: value for key, value in content.items() if key not in tables}
    known = {
        option.opts[0].lstrip("-").lower(): option for option in context.command.params if not option.is_eager
    }
    negated = {off.lstrip("-"): name for name, option in known.items() for off in option.secondary_opts}
    context.default_map = {}
    for key, value in (top_level | tables.get(context.info_name or "", {})).items():
        name = key.replace("_", "-")
        if name in negated and isinstance(value, bool):
            name, value = negated[name], not value
        option = known.get(name)
        if option is None:
            raise typer.BadParameter(f"{file} sets {key!r}. This command has: {', '.join(known)}.")
        texts = _as_columns(key, value) if option.metavar == options.COLUMNS else _as_typed(value)
        repeatable = option.multiple or option.nargs < 0
        context.default_map[str(option.name)] = texts if repeatable else ",".join(texts)


def _as_typed(value: Any) -> list[str]:
    """Turn a TOML value into what would be typed on the command line.

    A table gives NAME=VALUE entries, in which a list is the range LOW:HIGH.
    """
    if isinstance(value, dict):
        return [_quoted(f"{name}={':'.join(_as_typed(entry))}") for name, entry in value.items()]
    return list(map(str, value if isinstance(value, list) else [value]))


def _as_columns(key: str, value: Any) -> list[str]:
    """Turn a list of columns into one text, and a list of such lists into one text for each."""
    if not isinstance(value, list):
        return [str(value)]
    nested = [isinstance(entry, list) for entry in value]
    if any(nested) and not all(nested):
        raise typer.BadParameter(f"{key} mixes names and lists. Give one list of columns per category.")
    return [",".join(_quoted(str(name)) for name in group) for group in (value if any(nested) else [value])]


def _quoted(text: str) -> str:
    """Quote a name as in CSV, if it would otherwise be split at its commas."""
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text


Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", callback=_read_config, is_eager=True, help="Options in TOML. The command line wins."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


def run(
    job: Callable[[], R],
    show: Callable[[R], None],
    out: Path,
    as_json: bool,
    shortfalls: Callable[[R], Sequence[str]] | None = None,
) -> None:
    """Do a job that writes to `out`, alone or under torchrun, and report on it once.

    `show` prints the result unless JSON is asked for. If `shortfalls` gives any reasons, the command fails.
    """
    with advgeom.workers() as leads, only_json_on_stdout(as_json):
        result = job()
    if not leads:
        return
    if as_json:
        print((out / "summary.json").read_text(encoding="utf-8"), end="")
    else:
        show(result)
        terminal.say(f"Report: {out / 'report.html'}")
    reasons = shortfalls(result) if shortfalls else []
    for reason in reasons:
        terminal.complain("failed", reason)
    if reasons:
        raise typer.Exit(FELL_SHORT)


def only_json_on_stdout(as_json: bool) -> AbstractContextManager[Any]:
    """If JSON is asked for, send whatever a user's model prints to standard error."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()
