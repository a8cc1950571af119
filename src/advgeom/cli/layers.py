"""`advgeom layers`."""

from typing import Annotated

import typer

from advgeom.cli import options, terminal


def layers(
    model: options.Model,
    weights: options.Weights = None,
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="Gives the input's shape.")
    ] = None,
    shape: options.Shape = None,
) -> None:
    """List the layers that can be traced, with their shapes."""
    sides = options.integers(shape, "--shape", "3,32,32")
    from advgeom import workflows

    found = workflows.layers(model, weights=weights, data=data, shape=sides)
    rows = [(name, kind, "?" if size is None else " x ".join(map(str, size))) for name, kind, size in found]
    terminal.table(("layer", "kind", "shape"), rows, right=(2,))
    if not found or found[0][2] is None:
        terminal.say("Give --data or --shape to see the shapes, and the order in which the layers run.")
