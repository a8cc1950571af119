"""`advgeom neurons`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

import advgeom
from advgeom.cli import options, pipeline, terminal

if TYPE_CHECKING:
    from advgeom.workflows import Neurons, Populations

DATA = "A data set, vanhateren, or with --patch-size a folder of photographs.  [default: the model's own]"
LAYER = (
    "See `advgeom layers`. Repeat it to compare layers, and write MODEL=NAME for a layer of one model.  "
    "[default: an LCA, or the middle layer]"
)


def neurons(
    model: Annotated[
        list[str],
        Argument(
            metavar="MODEL...", help="As in audit. Several are compared, and the first is the baseline."
        ),
    ],
    layer: Annotated[list[str] | None, Option(metavar="NAME", help=LAYER)] = None,
    depth: Annotated[bool, Option("--depth", help="Compare up to 8 layers, from first to last.")] = False,
    data: Annotated[str | None, Option("--data", metavar="DATA", help=DATA)] = None,
    weights: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A checkpoint for a factory or a hub. Repeat it for each model."),
    ] = None,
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
    battery: Annotated[bool, Option(help="Test frequency, phase, contrast, size and plaids.")] = True,
    shape: options.Shape = None,
    patch_size: Annotated[int | None, Option(help="Cut whitened patches from --data.")] = None,
    batch_size: Annotated[int | None, Option(help="Stimuli per pass.  [default: by their size]")] = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    config: pipeline.Config = None,
    as_json: pipeline.Json = False,
) -> None:
    """Report the curvature and selectivity of a layer's neurons, or compare several layers."""
    alone = len(model) == 1 and len(weights or ()) <= 1
    out = options.folder(out, "advgeom-neurons", overwrite)
    job = partial(
        advgeom.neurons,
        model[0] if alone else model,
        data,
        layer=_layers(layer or []),
        depth=depth,
        weights=weights[0] if weights and alone else weights,
        out=out,
        overwrite=overwrite,
        neurons=neurons,
        units=options.integers(units, "--units", "0,5,12"),
        planes=planes,
        samples=samples,
        scale=scale,
        around=around,
        position=position,
        battery=battery,
        **options.reading(mean, std, shape, label),
        patch_size=patch_size,
        batch_size=batch_size,
        device=device,
        seed=seed,
    )
    pipeline.run(job, _show, out, as_json)


def _layers(entries: list[str]) -> str | list[str] | dict[str, list[str]] | None:
    """Parse the values of --layer, which either all name their model or none does."""
    by_model: dict[str, list[str]] = {}
    for entry in entries:
        model, _, name = entry.rpartition("=")
        by_model.setdefault(model, []).append(name)
    if "" not in by_model:
        return by_model or None
    if len(by_model) > 1:
        raise BadParameter("Write every --layer as MODEL=NAME, or none of them.")
    return entries if len(entries) > 1 else entries[0]


def _show(result: "Neurons | Populations") -> None:
    from advgeom.workflows import Populations
    from advgeom.workflows.neurons.findings import findings
    from advgeom.workflows.neurons.populations_page import findings as contrasts

    if isinstance(result, Populations):
        terminal.say(f"{', '.join(result.studies)}: one scale of {result.settings['scale']:.3g}")
        found = contrasts(result)
    else:
        terminal.say(
            f"{result.model}, layer {result.layer}: {len(result.units):,} of {result.width:,} neurons"
        )
        found = findings(result)
    for note in result.notes:
        terminal.say(note, "yellow")
    for finding in found:
        terminal.say(f"{finding.claim} {finding.detail}")
