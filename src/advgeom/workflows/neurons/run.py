"""Studying a layer's neurons: what they prefer, how their contours bend, and how selective they are."""

from collections.abc import Mapping, Sequence
from typing import Any

from advgeom.core.errors import AdvgeomError
from advgeom.core.seeding import seeded
from advgeom.core.storage import PathLike
from advgeom.core.validation import require_count
from advgeom.loading.models import LoadedModel, Statistic, load_with_notes, model_name
from advgeom.models import devices
from advgeom.models.borrowing import Model
from advgeom.runtime import folder
from advgeom.runtime.stages import Stages
from advgeom.workflows.compare.pairing import merge_notes
from advgeom.workflows.neurons.options import DataOptions, NeuronOptions, PlaneOptions
from advgeom.workflows.neurons.populations import Populations
from advgeom.workflows.neurons.preferences import find_frame
from advgeom.workflows.neurons.result import Neurons
from advgeom.workflows.neurons.stimuli import find_stimuli, input_shapes
from advgeom.workflows.neurons.study import Study
from advgeom.workflows.neurons.subject import choose_subjects
from advgeom.workflows.several import load_several

Source = Model | PathLike
Layers = str | Sequence[str] | None
SEVERAL = (Mapping, list, tuple)  # the types that hold several models


@folder.resumes
def neurons(
    model: Source | Mapping[str, Source] | Sequence[Source],
    data: Any = None,
    *,
    layer: Layers | Mapping[str, Layers] = None,
    depth: bool = False,
    weights: PathLike | Sequence[PathLike | None] | None = None,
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
    battery: bool = True,
    shape: Sequence[int] | None = None,
    patch_size: int | None = None,
    device: devices.Device = "auto",
    batch_size: int | None = None,
    seed: int = 0,
) -> Neurons | Populations:
    """Measure the curvature and selectivity of neurons as in Paiton et al. (2020), in one layer or several.

    Neurons of a first, fully connected layer prefer their weights. Their planes pass through the origin,
    with the inputs' mean length as `scale`. The preferred stimuli of other neurons are found by gradient
    ascent around a blank input of the data's mean colour, and their planes reach as far along them as the
    data typically do. Stimuli are not clipped to the range of the data.

    Several models or layers see the same stimuli around the same centre, at the largest scale that any of
    them would get alone.

    Parameters
    ----------
    model, weights, mean, std
        The model, as for `load_model`. A function or a `Classifier` is accepted too. Several models come
        in a list, or in a dict by name, and `weights` then has an entry for each. The first is the baseline.
    data
        What `data.load` takes, an array of inputs, "vanhateren", or with `patch_size` a folder of
        photographs. A file from `train` knows its own. Any other model needs `data` or `shape`.
    layer
        The name of a leaf module or a block. The default is an LCA, an autoencoder's code, or else the
        middle layer. A list compares several layers, and a dict gives each model's by its name.
    depth
        Compare up to eight layers, from the first to the last, of each model whose layers are not given.
    out
        A folder for the report and the results, in which an interrupted run also resumes.
    overwrite
        Replace the results that `out` already holds.
    name
        What the report calls a single model.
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
    battery
        With images, also test frequency, phase, contrast, size and plaids. See `response.Battery`.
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
    Neurons or Populations
        One row per measured neuron, with every plane and path behind it. It is a `Populations` if `model` or
        `layer` is a list or a dict, or with `depth`.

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
    >>> both = neurons({"a": torch.nn.Linear(5, 3), "b": torch.nn.Linear(5, 1)}, torch.randn(20, 5), planes=2)
    >>> [row["model"] for row in both.rows()]
    ['a', 'a', 'a', 'b']
    """
    which_data = DataOptions(source=data, label=label, shape=shape, patch_size=patch_size, samples=samples)
    which_neurons = NeuronOptions(depth=depth, position=position, count=neurons, units=units)
    which_planes = PlaneOptions(count=planes, scale=scale, around=around)
    require_count("seed", seed, 0)
    devices.as_device(device)
    stage = Stages()

    with stage("Loading"):
        loaded = _load(model, weights, name, mean, std)
        layers = _layers_by_model(layer, list(loaded))
        models = [one.model for one in loaded.values()]
        with seeded(seed):
            stimuli = find_stimuli(models, which_data, seed)
        test_input = None if around is None else stimuli.test_input(around)
        subjects = [
            (title, subject)
            for title, one, own_shape in zip(loaded, models, input_shapes(models, shape), strict=True)
            for subject in choose_subjects(
                one, layers[title], stimuli, own_shape, which_neurons, device, batch_size, seed
            )
        ]
    with stage("Finding preferred stimuli"):
        frame = find_frame([subject for _, subject in subjects], stimuli, scale, batch_size, seed)

    study = Study(
        frame=frame,
        test_input=test_input,
        planes=which_planes,
        position=position,
        battery=battery,
        batch_size=batch_size,
        seed=seed,
    )
    result: Neurons | Populations
    if isinstance(model, SEVERAL) or depth or not isinstance(layer, str | None):
        result = _compared(
            [study.run(title, loaded[title], subject, Stages()) for title, subject in subjects]
        )
    else:
        ((title, subject),) = subjects
        result = study.run(title, loaded[title], subject, stage)
    if out is not None:
        folder.write(out, result)
    return result


def _load(
    model: Any, weights: Any, name: str | None, mean: Statistic, std: Statistic
) -> dict[str, LoadedModel]:
    """Load one model or several, under the names that the report gives them."""

    def load(one: Source, file: PathLike | None) -> LoadedModel:
        return load_with_notes(one, weights=file, mean=mean, std=std)

    if isinstance(model, SEVERAL):
        return load_several(model, weights, load)
    if isinstance(weights, list | tuple):
        raise AdvgeomError("There is one model, and a list of weights. Give one file, or a list of models.")
    return {name or model_name(model): load(model, weights)}


def _layers_by_model(layer: Layers | Mapping[str, Layers], models: list[str]) -> dict[str, list[str]]:
    """List the layers that are asked of each model. None are listed for a model that gets its default."""
    given = layer if isinstance(layer, Mapping) else dict.fromkeys(models, layer)
    if unknown := [title for title in given if title not in models]:
        raise AdvgeomError(f"layer names the model {unknown[0]!r}. Choose from: {', '.join(models)}.")
    listed = {}
    for title in models:
        own = given.get(title)
        names: list[Any] = [] if own is None else list(own) if isinstance(own, list | tuple) else [own]
        if not all(isinstance(one, str) for one in names) or len(set(names)) < len(names):
            raise AdvgeomError(f"layer is {own!r}. Give a layer's name, or a list of different names.")
        listed[title] = names
    return listed


def _compared(studies: list[Neurons]) -> Populations:
    """Name each population by its model, its layer or both, whichever tells them apart."""
    models = [study.model for study in studies]
    if len(set(models)) == len(studies):
        names = models
    elif len(set(models)) == 1:
        names = [study.layer for study in studies]
    else:
        names = [f"{study.model}: {study.layer}" for study in studies]
    named, first = dict(zip(names, studies, strict=True)), studies[0]
    shared = {key: first.settings[key] for key in ("centre", "position", "seed")}
    return Populations(
        studies=named,
        notes=merge_notes({name: study.notes for name, study in named.items()}),
        settings={"scale": first.curvature.settings["scale"], **shared},
    )
