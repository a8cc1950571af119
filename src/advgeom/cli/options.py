"""Arguments and options that several commands share."""

from typing import Annotated

import typer

Data = Annotated[
    str,
    typer.Option(
        "--data",
        metavar="DATA",
        help="mnist, fashion-mnist, cifar10, digits (bundled), an .npz file or an image folder.",
    ),
]
Seed = Annotated[int, typer.Option(help="Seed of every random choice.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier run wrote to --out.")]
