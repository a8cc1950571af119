"""`advgeom train`."""

from pathlib import Path
from typing import Annotated

import typer

import advgeom
from advgeom.cli import options


def train(
    network: Annotated[str, typer.Argument(help="fc (128-128), conv (16-16) or vgg (three blocks).")],
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The safetensors file to write.")],
    epochs: Annotated[int | None, typer.Option(help="Passes over the training set.")] = None,
    step_size: Annotated[float | None, typer.Option(help="The peak learning rate.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Inputs per step.")] = None,
    budget: Annotated[float | None, options.budget("Train against PGD within this budget.")] = None,
    norm: options.Norm = options.Ball.linf,
    steps: Annotated[int, typer.Option(help="PGD steps per batch, with --budget.")] = 7,
    bounds: options.Bounds = "0,1",
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a network. After an interruption, the same command continues where it stopped."""
    model = advgeom.train(
        network,
        data,
        out=out,
        epochs=epochs,
        step_size=step_size,
        batch_size=batch_size,
        budget=budget,
        norm=norm.norm,
        steps=steps,
        bounds=options.bounds(bounds),
        seed=seed,
        overwrite=overwrite,
    )
    print(f"Test accuracy {advgeom.networks.describe(model)['accuracy']:.2%}. Saved to {out}")
