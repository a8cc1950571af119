"""Arguments and options that several commands share."""

from enum import StrEnum
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer

COLUMNS = "COLUMNS"  # the metavar of the options that list a table's columns


class Ball(StrEnum):
    """The norms in which a budget can be given."""

    linf = "linf"
    l2 = "l2"
    l1 = "l1"
    l0 = "l0"

    @property
    def norm(self) -> float:
        """The norm as a number."""
        return float(self.removeprefix("l"))


def number(text: str, option: str | None = None) -> float:
    """Parse a decimal or a fraction. An error names `option`."""
    try:
        above, slash, below = text.partition("/")
        return float(Fraction(above) / Fraction(below if slash else 1))
    except (ValueError, ArithmeticError) as error:
        raise typer.BadParameter(
            f"{text!r} is not a number such as 0.3 or 8/255.", param_hint=option
        ) from error


def bounds(text: str) -> tuple[float, float] | None:
    """Parse LOW,HIGH or "none"."""
    if text.lower() == "none":
        return None
    if text.count(",") != 1:
        raise typer.BadParameter(f"{text!r} is neither LOW,HIGH nor 'none'.", param_hint="--bounds")
    low, high = map(bound, text.split(","))
    return low, high


def bound(text: str) -> float:
    """Parse one end of a range, which "inf" or "-inf" leaves open."""
    return float(text) if text.strip().lower() in ("inf", "+inf", "-inf") else number(text, "--bounds")


def names(text: str | None) -> list[str] | None:
    """Split a list of names at its commas."""
    return None if text is None else [name.strip() for name in text.split(",")]


def reading(mean: str | None, std: str | None, shape: str | None, label: str | None) -> dict[str, Any]:
    """Parse into keywords the options that say how inputs reach the model."""
    given = {"mean": mean, "std": std}
    statistics = {key: [*map(number, text.split(","))] for key, text in given.items() if text is not None}
    return {**statistics, "shape": integers(shape, "--shape", "3,32,32"), "label": label}


def integers(text: str | None, option: str, example: str) -> list[int] | None:
    """Parse whole numbers with commas or "x" between them. An error names `option` and shows `example`."""
    try:
        return None if text is None else [int(part) for part in text.replace("x", ",").split(",")]
    except ValueError as error:
        raise typer.BadParameter(f"{text!r} is no list like {example}.", param_hint=option) from error


def index_or_name(text: str | None) -> int | str | None:
    """Parse a whole number, and leave any other text as it is."""
    return int(text) if text is not None and text.removeprefix("-").isdecimal() else text


def folder(out: Path | None, default: str, overwrite: bool) -> Path:
    """Return `out`, or else the first of default, default-2, default-3, ... that holds no finished run."""
    from advgeom.runtime.folder import finished

    names = (Path(default if i == 1 else f"{default}-{i}") for i in count(1))
    return out or next(name for name in names if overwrite or not finished(name))


Data = Annotated[
    str,
    typer.Option(
        "--data",
        metavar="DATA",
        help="mnist, fashion-mnist, cifar10, gray-cifar10, digits (bundled), an .npz, a CSV or "
        "Parquet table, or a folder.",
    ),
]
Seed = Annotated[int, typer.Option(help="Seed of every random choice.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier run wrote to --out.")]
Norm = Annotated[Ball, typer.Option(help="The norm of --budget.")]
Bounds = Annotated[str, typer.Option(metavar="LOW,HIGH", help="The range of valid inputs, or 'none'.")]
Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="file.py:factory, module:factory, hf:NAME, timm:NAME, torchvision:NAME, an .onnx file, or "
        "a file from `train`.",
    ),
]
Shape = Annotated[str | None, typer.Option(metavar="C,H,W", help="The shape of one input.")]
Weights = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A checkpoint for a factory's or hub's model.")
]
Mean = Annotated[str | None, typer.Option(metavar="R,G,B", help="Give the model (input - mean) / std.")]
Std = Annotated[
    str | None, typer.Option(metavar="R,G,B", help="Like --mean: one number, or one per channel.")
]
Label = Annotated[str | None, typer.Option(metavar="COLUMN", help="A table's column of classes.")]
Layers = Annotated[
    str | None,
    typer.Option(
        metavar="NAMES",
        help="Layers or patterns, with commas.  [default: all, or a deep model's blocks]",
    ),
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where the report goes.  [default: a new advgeom-* folder]")
]
