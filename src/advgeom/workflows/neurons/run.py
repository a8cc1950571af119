"""Studying a layer's neurons: what they prefer, how their contours bend, and how selective they are."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from advgeom.core.storage import PathLike
from advgeom.core.validation import require_count
from advgeom.loading.models import LoadedModel, Statistic, load_with_notes
from advgeom.models import devices
from advgeom.models.borrowing import Model
from advgeom.response import Curvature, Selectivity, population_curvature, selectivity
from advgeom.response.gratings import image_shape
from advgeom.response.open_response import OpenResponse, open_response
from advgeom.runtime import folder
from advgeom.runtime.stages import Stages
from advgeom.workflows.neurons.options import DataOptions, NeuronOptions, PlaneOptions
from advgeom.workflows.neurons.paths import attack_classifier, attack_neurons
from advgeom.workflows.neurons.preferences import Preferences, find_preferences
from advgeom.workflows.neurons.result import PICTURED, Neurons
from advgeom.workflows.neurons.subject import Subject, choose_subject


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
    """Measure the curvature and selectivity of the neurons of one layer, as in Paiton et al. (2020).

    Neurons of a first, fully connected layer prefer their weights. Their planes pass through the origin,
    with the inputs' mean length as `scale`. The preferred stimuli of other neurons are found by gradient
    ascent around a blank input of the data's mean colour, and their planes reach as far along them as the
    data typically do. Stimuli are not clipped to the range of the data.

    Parameters
    ----------
    model, weights, mean, std
        The model, as for `load_model`. A function or a `Classifier` is accepted too.
    data
        What `data.load` takes, an array of inputs, "vanhateren", or with `patch_size` a folder of
        photographs. A file from `train` knows its own. Any other model needs `data` or `shape`.
    layer
        The name of a leaf module or a block. The default is an LCA, an autoencoder's code, or else the
        middle layer.
    out
        A folder for the report and the results, in which an interrupted run also resumes.
    overwrite
        Replace the results that `out` already holds.
    name
        What the report calls the model.
    label
        The label column, if `data` is a table.
    neurons
        How many neurons to draw at random. The paper has 100.
    units
        The indices of the neurons to measure instead.
    planes
        Comparison planes per neuron, and as many random ones. The paper has 300.
    samples
        How many real inputs to show. The default is 100,000, or fewer large ones.
    scale
        The length of a plane's unit, in place of one that suits the data.
    around
        The index of a test input on which to centre the planes.
    position
        What a neuron is in a layer with positions, as for `response.at_layer`.
    shape
        The shape of one input. It is enough to run without data, which leaves out natural selectivity.
    patch_size
        The side of the whitened patches to cut from a folder of photographs.
    device
        Where the model runs: "auto", or a name such as "cpu" or "cuda:1".
    batch_size
        Stimuli per pass. By default it follows from their size.
    seed
        Decides the neurons, the inputs and the planes.

    Returns
    -------
    Neurons
        One row per measured neuron, with every plane and path behind it.

    Raises
    ------
    AdvgeomError
        If an option is invalid, the model or the data cannot be loaded, or the model fails on the stimuli,
        as one does that checks the range of its input.

    Examples
    --------
    >>> import torch
    >>> study = neurons(torch.nn.Linear(5, 3), torch.randn(20, 5), planes=2)
    >>> study.summary()["curvature"]["exo_origin"]  # the contours of linear neurons are flat
    0.0
    """
    which_data = DataOptions(source=data, label=label, shape=shape, patch_size=patch_size, samples=samples)
    which_neurons = NeuronOptions(layer=layer, position=position, count=neurons, units=units)
    which_planes = PlaneOptions(count=planes, scale=scale, around=around)
    require_count("seed", seed, 0)
    devices.as_device(device)
    stage = Stages()

    with stage("Loading"):
        loaded = load_with_notes(model, weights=weights, mean=mean, std=std)
        subject = choose_subject(loaded.model, which_data, which_neurons, device, batch_size, seed)
        test_input = None if around is None else subject.stimuli.test_input(around)

    with open_response(subject.response, subject.stimuli.examples, "data", batch_size, seed) as (response, _):
        with stage("Finding preferred stimuli"):
            preferences = find_preferences(response, subject, which_planes.scale, seed)
            centre = preferences.blank if test_input is None else test_input
        with stage("Measuring curvature"):
            curvature = _measure_curvature(response, subject, preferences, which_planes, centre, seed)
        with stage("Measuring selectivity"):
            selective = _measure_selectivity(response, subject, preferences, seed)
        with stage("Attacking"):
            paths = attack_neurons(response, subject.units, preferences, centre, seed)
            whole = attack_classifier(response, subject, preferences, batch_size, seed)

    result = Neurons(
        model=name or loaded.name,
        layer=subject.layer,
        data=subject.stimuli.name,
        width=response.neurons,
        units=subject.units,
        preferred=preferences.preferred,
        curvature=curvature,
        selectivity=selective,
        strongest=_strongest_inputs(subject, selective),
        paths=paths,
        classifier_paths=None if whole is None else whole.paths,
        classifier_moves=[] if whole is None else whole.moves,
        notes=[*loaded.notes, *_notes(subject, preferences), *response.runner.notes],
        seconds=stage.seconds,
        settings=_settings(loaded, subject, preferences, which_neurons, which_planes, seed),
    )
    if out is not None:
        folder.write(out, result)
    return result


def _measure_curvature(
    response: OpenResponse,
    subject: Subject,
    preferences: Preferences,
    planes: PlaneOptions,
    centre: Tensor | None,
    seed: int,
) -> Curvature:
    """Fit each neuron's contours in planes toward other neurons, and in random planes."""
    return population_curvature(
        response,
        subject.units,
        preferences.preferred,
        preferences.scale,
        others=preferences.pool,
        planes=planes.count,
        centre=centre,
        seed=seed,
        outermost=True,
    )


def _measure_selectivity(
    response: OpenResponse, subject: Subject, preferences: Preferences, seed: int
) -> Selectivity | None:
    """Show gratings and real inputs. The result is None if there is no data and the inputs are not images."""
    inputs = subject.stimuli.inputs
    if inputs is None and image_shape(tuple(response.shape)) is None:
        return None
    pixel_rms = preferences.input_length / response.shape.numel() ** 0.5
    return selectivity(
        response,
        subject.units,
        preferences.preferred,
        inputs,
        amplitude=pixel_rms / 2,  # which is 1 for the paper's patches, as in the paper
        centre=preferences.blank,
        seed=seed,
    )


def _strongest_inputs(subject: Subject, selective: Selectivity | None) -> Tensor | None:
    """Return the real inputs that most excite each of the neurons that the report pictures."""
    if subject.stimuli.inputs is None or selective is None or selective.strongest is None:
        return None
    return subject.stimuli.inputs[selective.strongest[:PICTURED]]


def _notes(subject: Subject, preferences: Preferences) -> list[str]:
    """Say how the data was read, and what could not be measured."""
    labelled = subject.stimuli.labelled
    notes = [] if labelled is None else list(labelled.notes)
    if subject.stimuli.inputs is None:
        notes.append(
            "There is no data, so natural selectivity is left out and the scale is "
            f"{preferences.scale:.3g}. Give --data."
        )
    if silent := int((~preferences.responsive).sum()):
        notes.append(
            f"{silent} of the {len(subject.units)} neurons have no preferred stimulus, and so no planes."
        )
    return notes


def _settings(
    loaded: LoadedModel,
    subject: Subject,
    preferences: Preferences,
    neurons: NeuronOptions,
    planes: PlaneOptions,
    seed: int,
) -> dict[str, Any]:
    """Record which model the result describes, and how its planes were laid."""
    if planes.around is not None:
        centre = f"input {planes.around}"
    elif preferences.blank is not None:
        centre = "a blank input of the data's mean colour"
    else:
        centre = "the origin"
    return {
        "preferred": "optimised" if subject.input_weights is None else "weights",
        "centre": centre,
        "position": neurons.position,
        "seed": seed,
        **loaded.provenance(),
    }
