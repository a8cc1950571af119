"""Arguments and options that several commands share."""

import math
from enum import StrEnum
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer


class Ball(StrEnum):
    """The norms in which a budget can be given."""

    linf = "linf"
    l2 = "l2"

    @property
    def norm(self) -> float:
        return 2 if self is Ball.l2 else math.inf


def number(text: str) -> float:
    """A decimal or a fraction."""
    try:
        return float(Fraction(text))
    except (ValueError, ArithmeticError) as error:
        raise typer.BadParameter(f"{text!r} is not a number such as 0.3 or 8/255.") from error


def bounds(text: str) -> tuple[float, float] | None:
    if text.lower() == "none":
        return None
    if text.count(",") != 1:
        raise typer.BadParameter(f"{text!r} is neither LOW,HIGH nor 'none'.", param_hint="--bounds")
    low, high = map(number, text.split(","))
    return low, high


def integers(text: str | None, option: str, example: str) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.replace("x", ",").split(",")]
    except ValueError as error:
        raise typer.BadParameter(f"{text!r} is no list like {example}.", param_hint=option) from error


def index_or_name(text: str | None) -> int | str | None:
    return int(text) if text is not None and text.removeprefix("-").isdecimal() else text


def folder(out: Path | None, default: str, overwrite: bool) -> Path:
    """`out`, or else the first of default, default-2, default-3, ... that may be written."""
    names = (Path(default if i == 1 else f"{default}-{i}") for i in count(1))
    return out or next(name for name in names if overwrite or not name.exists())


def budget(description: str) -> Any:
    return typer.Option(parser=number, metavar="SIZE", help=f"{description} Such as 0.3 or 8/255.")


Data = Annotated[
    str,
    typer.Option(
        "--data",
        metavar="DATA",
        help="mnist, fashion-mnist, cifar10, gray-cifar10, digits (bundled), an .npz or an image folder.",
    ),
]
Seed = Annotated[int, typer.Option(help="Seed of every random choice.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier run wrote to --out.")]
Norm = Annotated[Ball, typer.Option(help="The norm of --budget.")]
Bounds = Annotated[str, typer.Option(metavar="LOW,HIGH", help="The range of valid inputs, or 'none'.")]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A file that `train` wrote, file.py:factory or module:factory.")
]
Shape = Annotated[str | None, typer.Option(metavar="C,H,W", help="The shape of one input.")]
Weights = Annotated[Path | None, typer.Option(metavar="FILE", help="The state dict of a factory's model.")]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where the report goes.  [default: a new advgeom-* folder]")
]
Output = Annotated[
    str | None, typer.Option(metavar="KEY", help="Index or key of the scores, if the model returns several.")
]
Effort = Annotated[float, typer.Option(help="Scales the steps of the minimal attacks.")]
Levels = Annotated[int | None, typer.Option(help="Values per feature; 256 keeps examples 8-bit.")]
References = Annotated[
    int | None, typer.Option(help="Training inputs that the trace searches; 0 skips it.  [default: all]")
]
Neighbours = Annotated[
    int | None, typer.Option(help="Neighbours.  [default: 100, or less for small classes]")
]
BatchSize = Annotated[int | None, typer.Option(help="Inputs per pass.  [default: by the model's size]")]
