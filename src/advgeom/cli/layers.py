"""`advgeom layers`."""

import json
from typing import Annotated

import typer

from advgeom.cli import options, pipeline, terminal


def layers(
    model: options.Model,
    weights: options.Weights = None,
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="Gives the input's shape.")
    ] = None,
    shape: options.Shape = None,
    layers: options.Layers = None,
    config: pipeline.Config = None,
    as_json: pipeline.Json = False,
) -> None:
    """List the layers that an audit traces, with their shapes. --layers '*' lists all that it can."""
    sides = options.integers(shape, "--shape", "3,32,32")
    from advgeom import workflows

    with pipeline.only_json_on_stdout(as_json):
        found = workflows.layers(model, weights=weights, data=data, shape=sides, layers=options.names(layers))
    if as_json:
        print(json.dumps([{"name": name, "kind": kind, "shape": size} for name, kind, size in found]))
        return
    rows = [(name, kind, "?" if size is None else " x ".join(map(str, size))) for name, kind, size in found]
    terminal.table(("layer", "kind", "shape"), rows, right=(2,))
    if not found or found[0][2] is None:
        terminal.say("Give --data or --shape to see the shapes, and the order in which the layers run.")
    elif layers is None:
        terminal.say("An audit traces these. --layers '*' lists all that can be traced.")
