"""`advgeom train`."""

import json
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import advgeom
from advgeom.cli import options, pipeline

NETWORKS = (
    "fc (128-128), conv (16-16), vgg (three blocks); lca2 or lca3 (two or three layers, the first an LCA), "
    "mlp2 or mlp3 (controls without LCA); lca-conv (a convolutional LCA, trained end to end) or its control "
    "relu-conv; or, also with --data vanhateren, dictionary (an LCA alone), "
    "linear-ae, relu-ae, sigmoid-ae, divisive-ae, learned-divisive-ae or energy-ae."
)


def train(
    network: Annotated[str, typer.Argument(help=NETWORKS)],
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The safetensors file to write.")],
    epochs: Annotated[int | None, typer.Option(help="Passes over the training set.")] = None,
    step_size: Annotated[float | None, typer.Option(help="The peak learning rate.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Inputs per step.")] = None,
    weight_decay: Annotated[float | None, typer.Option(help="The pull of the weights toward zero.")] = None,
    flip: Annotated[bool, typer.Option("--flip", help="Mirror half of the training images.")] = False,
    budget: Annotated[
        float | None,
        typer.Option(
            parser=options.number, metavar="SIZE", help="Train against PGD within a budget such as 8/255."
        ),
    ] = None,
    norm: options.Norm = options.Ball.linf,
    steps: Annotated[int, typer.Option(help="PGD steps per batch, with --budget.")] = 7,
    bounds: options.Bounds = "0,1",
    neurons: Annotated[
        int | None, typer.Option(help="Width of an lca, mlp or ae first layer.  [default: 768]")
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="The LCA's threshold, lambda.")] = None,
    lca_steps: Annotated[int | None, typer.Option(help="The LCA's Euler steps.")] = None,
    batches: Annotated[int | None, typer.Option(help="Batches of dictionary learning.")] = None,
    method: Annotated[str | None, typer.Option(help="Of dictionary learning: fast or paper.")] = None,
    group_size: Annotated[int | None, typer.Option(help="Neurons that share the LCA's threshold.")] = None,
    dictionary: Annotated[Path | None, typer.Option(metavar="FILE", help="Use this file's LCA.")] = None,
    views: Annotated[int | None, typer.Option(help="Crops of each gray-cifar10 image to code.")] = None,
    patch_size: Annotated[int | None, typer.Option(help="Learn from patches of photographs.")] = None,
    device: options.Device = "cpu",
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    as_json: pipeline.Json = False,
    config: pipeline.Config = None,
) -> None:
    """Train a network. After an interruption, the same command continues where it stopped."""
    model = advgeom.train(
        network,
        data,
        out=out,
        epochs=epochs,
        step_size=step_size,
        batch_size=batch_size,
        weight_decay=weight_decay,
        flip=flip or None,
        budget=budget,
        norm=norm.norm,
        steps=steps,
        bounds=options.bounds(bounds),
        neurons=neurons,
        threshold=threshold,
        lca_steps=lca_steps,
        batches=batches,
        method=cast(Any, method),  # `train` refuses an unknown one.
        group_size=group_size,
        dictionary=dictionary,
        views=views,
        patch_size=patch_size,
        device=device,
        seed=seed,
        overwrite=overwrite,
    )
    record = advgeom.networks.describe(model)
    if as_json:
        print(json.dumps(record, indent=2))
    elif "accuracy" in record:
        print(f"Test accuracy {record['accuracy']:.2%}. Saved to {out}")
    elif "unexplained" in record:
        print(f"Reconstruction loses {record['unexplained']:.1%} of held-out power. Saved to {out}")
    else:
        print(f"Held-out energy {record['energy']:.4g}, {record['active']:.1%} active. Saved to {out}")
