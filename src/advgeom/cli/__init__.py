"""The command line: each command parses, calls one function and prints.

Nothing here imports torch until a command runs, so that `--help` is instant.
"""

import atexit
import gc
import io
import sys
import warnings
from typing import Annotated, Any

import typer

from advgeom import AdvgeomError, __version__
from advgeom.cli import audit, compare, demo, harden, layers, neurons, reproduce, train
from advgeom.cli.terminal import complain

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    demo.demo,
    train.train,
    audit.audit,
    compare.compare,
    harden.harden,
    neurons.neurons,
    layers.layers,
    reproduce.reproduce,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"advgeom {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Measure how easily a PyTorch model is fooled, at which layer, and whether the number can be trusted."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends it with one line on standard error and exit code 1."""
    # Walking the objects of torch and Numba, as they load and again at exit, is a third of a short command.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    # Redirected output on Windows has a legacy code page, in which "L∞" would raise an error.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="advgeom")
        except (AdvgeomError, OSError) as error:
            complain("error", error)
            sys.exit(1)


def _show_warning(message: Any, *origin: Any, **more: Any) -> None:
    complain("warning", message)
