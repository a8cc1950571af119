"""Studying a layer's neurons: what they prefer, how their contours bend, and how selective they are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from advgeom import response as rs
from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import Inputs, excerpt
from advgeom.core.storage import PathLike
from advgeom.core.validation import as_tensor, require_count, require_given_counts, require_positive
from advgeom.data import Data
from advgeom.data.natural import PIXEL_NORM
from advgeom.loading.models import Statistic, load_model, model_name
from advgeom.models import devices
from advgeom.models.borrowing import Model, borrowed
from advgeom.models.classifier import open_classifier
from advgeom.models.outputs import decide
from advgeom.response.gratings import image_shape
from advgeom.response.planes import axes
from advgeom.response.probe import Probe
from advgeom.runtime import folder
from advgeom.runtime.stages import Stages
from advgeom.sparse import LCA
from advgeom.threat.norms import unit_length
from advgeom.workflows.neurons.result import Neurons
from advgeom.workflows.neurons.stimuli import default_layer, find_stimuli, first_layer

MAPS, CLASSIFIER_PATHS, PICTURED = 8, 4, 24
THRESHOLDS_PER_NORM = 16 * PIXEL_NORM / 0.72  # the paper's mean patch length over its LCA's threshold


@folder.resumes
def neurons(
    model: Model | PathLike,
    data: Any = None,
    *,
    layer: str | None = None,
    weights: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    name: str | None = None,
    mean: Statistic = None,
    std: Statistic = None,
    label: str | None = None,
    neurons: int = 64,
    units: Sequence[int] | None = None,
    planes: int = 10,
    samples: int | None = None,
    scale: float | None = None,
    around: int | None = None,
    position: str = "centre",
    shape: Sequence[int] | None = None,
    patch_size: int | None = None,
    device: devices.Device = "auto",
    batch_size: int | None = None,
    seed: int = 0,
) -> Neurons:
    """The curvature and selectivity of the neurons of one layer, as in Paiton et al. (2020).

    model, weights, mean, std, label, out, device: as in `audit`. layer: an LCA, or else the middle layer.
    data: what `data.load` takes, an array of inputs, "vanhateren", or with `patch_size` a folder of
    photographs. A file from `train` knows its own; any other model needs `data` or the input's `shape`.
    neurons, units: how many neurons to draw, or which. position: as in `response.at_layer`.
    planes: of each kind, per neuron. The paper has 100 neurons and 300 planes.
    samples: how many inputs to show. The default is 100,000, or fewer large ones.
    around: centre the planes on this input of the test set.

    Neurons of a first, fully connected layer prefer their weights. Their planes pass through the origin,
    with the inputs' mean length as `scale`. Others are optimised around a blank input of the data's
    mean colour, and their planes reach as far along a preferred stimulus as the data typically do.
    """
    require_count("neurons", neurons)
    require_count("planes", planes)
    require_given_counts(1, samples=samples)
    require_count("seed", seed, 0)
    require_positive("scale", 1 if scale is None else scale)
    devices.as_device(device)
    stage, notes = Stages(), []
    running: dict[str, Any] = {"batch_size": batch_size, "seed": seed}

    with stage("Loading"):
        name, model = name or model_name(model), load_model(model, weights=weights, mean=mean, std=std)
        with borrowed(model, seed):
            stimuli = find_stimuli(model, data, shape, patch_size, samples, seed, label)
            x, like, model = stimuli.x, stimuli.like, devices.placed(model, device, stimuli.like)
            Probe(
                rs.at_layer(model, "output" if layer is None else layer), like, False, batch_size
            )  # it runs
            layer = default_layer(model, like[:3]) if layer is None else layer
            respond = rs.at_layer(model, layer, position=position)
            probe, first = Probe(respond, like, False, batch_size), first_layer(model, layer, like[:3])
            chosen = _choose(probe, neurons, units)
        anchor = _anchor(stimuli.labelled.x_test if stimuli.labelled else x, around, like)

    with stage("Finding preferred stimuli"):
        blank = None if first is not None or x is None else _blank(x)
        centred = None if x is None else (x if blank is None else x - blank).flatten(1).float()
        length = _guess_length(first) if centred is None else float(centred.norm(dim=1).mean()) or 1.0
        if first is not None:
            pool = unit_length(first.weight.detach().cpu()).reshape(-1, *like.shape[1:])
            members, preferred, scale = torch.arange(len(pool)), pool[chosen], scale or length
        else:
            if scale is None and centred is not None:
                rough = rs.preferred_stimuli(
                    respond, chosen, like, length / 8, centre=blank, steps=25, **running
                )
                reach = (centred @ rough.flatten(1).T.to(centred)).abs().amax(0)
                scale = float(reach[reach > 0].median()) / 2 if reach.any() else None
            scale = scale or length
            preferred = rs.preferred_stimuli(respond, chosen, like, scale, centre=blank, **running).cpu()
            members, pool = chosen, preferred
        del centred
    if x is None:
        notes.append(
            f"There is no data, so natural selectivity is left out and the scale is {scale:.3g}. Give --data."
        )
    if silent := int((~preferred.flatten(1).any(1)).sum()):
        notes.append(f"{silent} of the {len(chosen)} neurons have no preferred stimulus, and so no planes.")

    placed = {"centre": blank if anchor is None else anchor, **running}
    with stage("Measuring curvature"):
        curvature = rs.population_curvature(
            respond, chosen, preferred, scale, others=pool, planes=planes, outermost=True, **placed
        )
    selectivity = None
    if x is not None or image_shape(tuple(like.shape[1:])):
        with stage("Measuring selectivity"):
            amplitude = length / like[0].numel() ** 0.5 / 2  # half a pixel's RMS: 1 for the paper's patches
            selectivity = rs.selectivity(
                respond, chosen, preferred, x, amplitude=amplitude, centre=blank, **running
            )
    with stage("Attacking"):
        live = preferred.flatten(1).any(1).argsort(descending=True, stable=True)[:MAPS]
        paths = _neuron_paths(respond, chosen[live], preferred[live], pool, scale, placed)
        crossing = _classifier_paths(model, respond, stimuli.labelled, members, pool, first is None, running)

    best = None if x is None or selectivity is None else selectivity.strongest
    place = "the origin" if blank is None else "a blank input of the data's mean colour"
    result = Neurons(
        model=name,
        layer=layer,
        data=stimuli.name,
        width=probe.neurons,
        units=chosen,
        preferred=preferred,
        curvature=curvature,
        selectivity=selectivity,
        strongest=None if x is None or best is None else x[best[:PICTURED]].cpu(),
        paths=paths,
        **crossing,
        notes=notes,
        seconds=stage.seconds,
        settings={
            "preferred": "optimised" if first is None else "weights",
            "centre": place if around is None else f"input {around}",
            "position": position,
            "seed": seed,
        },
    )
    if out is not None:
        folder.write(out, result)
    return result


def _choose(probe: Probe, count: int, units: Sequence[int] | None) -> Tensor:
    if units is None:
        return torch.randperm(probe.neurons)[:count].sort().values
    indices = as_tensor(units, "units").flatten()
    if not len(indices) or len(indices.unique()) < len(indices):
        raise AdvgeomError("units is empty or repeats a neuron. List each neuron's index once.")
    return probe.units(indices, len(indices))


def _anchor(inputs: Inputs | None, around: int | None, like: Tensor) -> Tensor | None:
    if around is None:
        return None
    require_count("around", around, 0)
    if inputs is None or around >= len(inputs):
        have = "there is no data" if inputs is None else f"the inputs run from 0 to {len(inputs) - 1}"
        raise AdvgeomError(f"around is {around}, but {have}. Name an input of --data.")
    return inputs[around].reshape(like.shape[1:])


def _blank(x: Tensor) -> Tensor:
    """The mean input; for images, the mean of each channel everywhere."""
    return x.mean((0, 2, 3) if x.ndim == 4 else 0, keepdim=True)[0].expand(x.shape[1:])


def _guess_length(first: nn.Module | None) -> float:
    return (first.threshold * THRESHOLDS_PER_NORM if isinstance(first, LCA) else 0) or 1.0


def _neuron_paths(
    respond: Model, units: Tensor, preferred: Tensor, pool: Tensor, scale: float, placed: dict[str, Any]
) -> rs.AttackPaths:
    """Attacks from where each neuron begins to respond, off the axis toward its nearest neighbour."""
    overlap = preferred.flatten(1).double() @ pool.flatten(1).double().T
    closeness, nearest = overlap.masked_fill((overlap.abs() > 0.99) | ~pool.flatten(1).any(1), -2).max(1)
    noise = torch.randn(preferred.shape, generator=torch.Generator().manual_seed(placed["seed"]))
    other = pool[nearest].index_put((closeness == -2,), noise[closeness == -2].to(pool))
    onset = rs.curvature(
        respond, units, preferred, other, scale, level=0.15, outermost=True, **placed
    ).contour
    along = onset.sum(1).nan_to_num(1).clamp(-1.5, 1.5)  # the contour at y = 1
    frames = axes(preferred, other)
    start = (scale * (along[:, None] * frames[:, 0] + frames[:, 1])).reshape(preferred.shape).to(preferred)
    start = start if placed["centre"] is None else start + placed["centre"].to(start)
    running = {key: placed[key] for key in ("batch_size", "seed")}
    walks = rs.neuron_attack(respond, units, start, step_size=0.035 * scale, steps=40, **running)
    return rs.project_paths(respond, units, preferred, other, walks, scale, points=30, **placed)


def _classifier_paths(
    model: Model,
    respond: Model,
    data: Data | None,
    units: Tensor,
    pool: Tensor,
    deep: bool,
    running: dict[str, Any],
) -> dict[str, Any]:
    """The paper's Figure 6, if the model classifies the data. Deep planes go through the input."""
    if data is None or len(units) < 2:
        return {}
    try:
        with open_classifier(model, data.x_test[:4], **running) as net:
            rows = torch.randperm(len(data.x_test))[: 8 * CLASSIFIER_PATHS]
            logits = net.logits(data.x_test[rows])
    except AdvgeomError:  # its output is not class scores
        return {}
    right = (decide(logits) == data.y_test[rows]).nonzero()[:CLASSIFIER_PATHS, 0]
    if net.classes != len(data.classes) or not len(right):
        return {}
    x, (labels, targets) = data.x_test[rows[right]], logits[right].topk(2).indices.T
    low, high = map(float, excerpt(data.x_test).aminmax())
    options = {"bounds": (low, high), "batch_size": running["batch_size"]}
    walks = rs.classifier_attack(model, x, targets, step_size=0.002 * (high - low) or 1, **options)
    moving = walks.diff(dim=1).flatten(2).any(2).any(0)
    walks = walks[:, : max(1, int(moving.sum())) + 1].reshape(len(x), -1, *pool.shape[1:])
    with borrowed(model):
        probe = Probe(respond, walks[:, 0], False, None)
        change = (probe(walks[:, -1]) - probe(walks[:, 0]))[:, units]
    rising = change.argmax(1)
    falling = change.scatter(1, rising[:, None], torch.inf).argmin(1)
    planes = units[rising], pool[rising], pool[falling]
    centre = walks[:, 0] if deep else None
    return {
        "classifier_paths": rs.project_paths(respond, *planes, walks, centre=centre, points=30, **running),
        "classifier_moves": [
            (data.classes[a], data.classes[b]) for a, b in zip(labels, targets, strict=True)
        ],
    }
