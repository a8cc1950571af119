"""What a script needs of a command: a config file, JSON on standard output, and an exit code."""

import sys
import tomllib
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import advgeom
from advgeom.cli import terminal

FELL_SHORT = 3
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
    sections = {key: value for key, value in content.items() if key in commands and isinstance(value, dict)}
    given = {key: content[key] for key in content if key not in sections} | sections.get(
        context.info_name or "", {}
    )
    known = {
        option.opts[0].lstrip("-").lower(): option for option in context.command.params if not option.is_eager
    }
    context.default_map = {}
    for key, value in given.items():
        if (option := known.get(key.replace("_", "-"))) is None:
            raise typer.BadParameter(f"{file} sets {key!r}. This command has: {', '.join(known)}.")
        if isinstance(value, dict):
            value = [f"{name}={limit}" for name, limit in value.items()]
        texts = list(map(str, value if isinstance(value, list) else [value]))
        context.default_map[str(option.name)] = (
            texts if option.multiple or option.nargs < 0 else ",".join(texts)
        )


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
    """Do a job that writes to `out`, alone or under torchrun, and report on it once."""
    with advgeom.workers() as leads, aside(as_json):
        result = job()
    if not leads:
        return
    if as_json:
        print((out / "summary.json").read_text(encoding="utf-8"), end="")
    else:
        show(result)
        terminal.say(f"Report: {out / 'report.html'}")
    if shortfalls and (reasons := shortfalls(result)):
        for reason in reasons:
            terminal.complain("failed", reason)
        raise typer.Exit(FELL_SHORT)


def aside(as_json: bool) -> Any:
    """Keeps what a user's model prints out of the JSON."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()
