"""`advgeom neurons`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

import advgeom
from advgeom.cli import options, pipeline, terminal

if TYPE_CHECKING:
    from advgeom.workflows import Neurons

DATA = "A data set, vanhateren, or with --patch-size a folder of photographs.  [default: the model's own]"


def neurons(
    model: options.Model,
    layer: Annotated[
        str | None,
        Option(metavar="NAME", help="See `advgeom layers`.  [default: an LCA, or the middle layer]"),
    ] = None,
    data: Annotated[str | None, Option("--data", metavar="DATA", help=DATA)] = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    label: options.Label = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    neurons: Annotated[int, Option(help="How many neurons to draw.")] = 64,
    units: Annotated[str | None, Option(metavar="I,J,...", help="Measure these neurons instead.")] = None,
    planes: Annotated[int, Option(help="Comparison planes per neuron, and as many random ones.")] = 10,
    samples: Annotated[
        int | None, Option(help="Real inputs to show.  [default: 100000, or fewer large ones]")
    ] = None,
    scale: Annotated[
        float | None, Option(help="The length of a plane's unit.  [default: by the data]")
    ] = None,
    around: Annotated[
        int | None, Option(metavar="INDEX", help="Centre the planes on this test input.")
    ] = None,
    position: Annotated[str, Option(help="A channel's neuron: centre, mean or all.")] = "centre",
    shape: options.Shape = None,
    patch_size: Annotated[int | None, Option(help="Cut whitened patches from --data.")] = None,
    batch_size: Annotated[int | None, Option(help="Stimuli per pass.  [default: by their size]")] = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    config: pipeline.Config = None,
    as_json: pipeline.Json = False,
) -> None:
    """Report the curvature and selectivity of a layer's neurons."""
    out = options.folder(out, "advgeom-neurons", overwrite)
    job = partial(
        advgeom.neurons,
        model,
        data,
        layer=layer,
        weights=weights,
        out=out,
        overwrite=overwrite,
        neurons=neurons,
        units=options.integers(units, "--units", "0,5,12"),
        planes=planes,
        samples=samples,
        scale=scale,
        around=around,
        position=position,
        **options.reading(mean, std, shape, label),
        patch_size=patch_size,
        batch_size=batch_size,
        device=device,
        seed=seed,
    )
    pipeline.run(job, _show, out, as_json)


def _show(result: "Neurons") -> None:
    from advgeom.workflows.neurons.page import findings

    terminal.say(f"{result.model}, layer {result.layer}: {len(result.units):,} of {result.width:,} neurons")
    for note in result.notes:
        terminal.say(note, "yellow")
    for finding in findings(result):
        terminal.say(f"{finding.claim} {finding.detail}")
