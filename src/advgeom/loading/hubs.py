"""Image classifiers from Hugging Face, timm and torchvision, with their own preprocessing folded in."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.prepared import Prepared
from advgeom.data.class_names import imagenet
from advgeom.loading.checkpoints import read_checkpoint
from advgeom.loading.state_dicts import ChosenWeights, StateDict, choose_weights, load_weights, misfit

SAFE_LOADING = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"  # makes every torch.load use the restricted unpickler
PROBE_SIDES = (256, 320)  # two sizes of image, to see whether a transform gives all images one size
MAX_CAUSE_LENGTH = 240  # characters of a library's error to quote
NAMED_KEYS = 4  # keys of each kind that a message about unfitting weights lists


@dataclass(frozen=True)
class HubModel:
    """A network as its library provides it.

    Attributes
    ----------
    network
        The classifier, which takes normalised inputs.
    transform
        The library's own way from a photograph to the network's input.
    classes
        The names of the classes, if the library knows them.
    channels
        The number of channels of an input.
    load
        Loads a checkpoint's state dict into the network, whose keys the library may have renamed since.
    """

    network: nn.Module
    transform: Callable[[Image.Image], Tensor]
    classes: Sequence[str] | None
    channels: int = 3
    load: Callable[[nn.Module, StateDict, Path], None] = load_weights


def from_hub(
    hub: str, name: str, weights: Path | None, *, normalised: bool = False
) -> tuple[Prepared, ChosenWeights | None]:
    """Load a published model, or its architecture with the weights of a checkpoint.

    Parameters
    ----------
    hub
        A key of `HUBS`.
    name
        The model's name there, or a local folder.
    weights
        A checkpoint to use in place of the published weights. It may have another number of classes.
    normalised
        Whether the caller replaces the model's mean and std. See `choose_weights`.

    Returns
    -------
    model : Prepared
        The model in evaluation mode. It takes pixels in [0, 1].
    chosen : ChosenWeights or None
        The set of weights that was taken from the checkpoint.

    Raises
    ------
    AdvgeomError
        If the library is missing, the name is no image classifier's, or the checkpoint does not fit.
    """
    content = None if weights is None else read_checkpoint(weights)
    build = partial(HUBS[hub], name, pretrained=weights is None)
    with _calling_library(hub, name), torch.random.fork_rng([]):
        model = build(classes=None)
        if weights is None:
            return _with_preprocessing(model).eval(), None
        chosen = choose_weights(model.network, content, weights, normalised=normalised)
        head_key, head = list(model.network.named_parameters())[-1]
        saved_head = chosen.state.get(head_key, head)
        if saved_head.shape[:1] != head.shape[:1]:
            model = replace(build(classes=len(saved_head)), classes=None)
        model.load(model.network, chosen.state, weights)
        return _with_preprocessing(model).eval(), chosen


@contextmanager
def _calling_library(hub: str, name: str) -> Iterator[None]:
    """Forbid unpickling, which torchvision's downloads would allow, and report any failure in one line."""
    before = os.environ.get(SAFE_LOADING)
    os.environ[SAFE_LOADING] = "1"
    try:
        yield
    except AdvgeomError:
        raise
    except Exception as error:
        cure = "Check that it names an image classifier, and that the hub can be reached."
        if isinstance(error, ImportError):
            cure = f"Install it: pip install {'transformers' if hub == 'hf' else hub}."
        cause = " ".join(str(error).split())[:MAX_CAUSE_LENGTH]
        raise AdvgeomError(
            f"Loading {hub}:{name} failed ({type(error).__name__}: {cause}). {cure}"
        ) from error
    finally:
        del os.environ[SAFE_LOADING]
        if before is not None:
            os.environ[SAFE_LOADING] = before


def _with_preprocessing(model: HubModel) -> Prepared:
    """Split the library's transform into its framing, which stays outside, and the rest, which goes inside.

    The transform is measured on plain colours, which needs no knowledge of its many options. It maps a
    pixel p to (p[order] - mean) / std, so black gives -mean / std, and each primary colour raises one
    channel by 1 / std.
    """
    mode = "L" if model.channels == 1 else "RGB"

    def transformed(colour: Sequence[int], side: int = PROBE_SIDES[0]) -> Tensor:
        return model.transform(Image.new(mode, (side, side), tuple(colour)))

    black, larger_black = (transformed([0] * model.channels, side) for side in PROBE_SIDES)
    primaries = [
        transformed(colour) for colour in (255 * torch.eye(model.channels, dtype=torch.int)).tolist()
    ]
    centre = slice(None), black.shape[1] // 2, black.shape[2] // 2
    gain, order = torch.stack([(primary - black)[centre] for primary in primaries], dim=1).max(1)
    mean = -black[centre] / gain
    std = 1 / gain
    transform = model.transform

    def framing(image: Image.Image) -> Image.Image:
        pixels = (transform(image.convert(mode)).permute(1, 2, 0) * std + mean)[..., order.argsort()]
        return Image.fromarray((255 * pixels).round().clamp(0, 255).squeeze(2).numpy().astype(np.uint8))

    fixed_size = black.shape == larger_black.shape
    return Prepared(
        model.network,
        mean.tolist(),
        std.tolist(),
        order=None if order.tolist() == sorted(order.tolist()) else tuple(order.tolist()),
        shape=tuple(black.shape) if fixed_size else None,
        framing=framing if fixed_size else None,
        classes=model.classes,
    )


def _hugging_face(name: str, *, pretrained: bool, classes: int | None) -> HubModel:
    from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if classes is not None:
        config.num_labels = classes
    # A config could otherwise name an attention kernel on the hub, which is remote code too.
    options: dict[str, Any] = {"attn_implementation": "eager", "dtype": torch.float32}
    if pretrained:
        network, report = AutoModelForImageClassification.from_pretrained(
            name, output_loading_info=True, trust_remote_code=False, **options
        )
        if faults := _loading_faults(report):
            raise AdvgeomError(
                f"The weights of hf:{name} are not those of a whole image classifier ({faults}). "
                "Name a model that was trained to classify images."
            )
    else:
        network = AutoModelForImageClassification.from_config(config, trust_remote_code=False, **options)
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    names = [str(config.id2label[i]) for i in range(config.num_labels)]
    return HubModel(
        network,
        transform=lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        classes=None if names == [f"LABEL_{i}" for i in range(len(names))] else names,
        channels=getattr(config, "num_channels", 3),
        load=_load_with_transformers,
    )


def _load_with_transformers(network: Any, state: StateDict, path: Path) -> None:
    """Load a state dict. If its keys are not the network's, transformers converts them first.

    The library saves ViT, DeiT, Swin, DINOv2 and others under older keys than their modules have, and
    only `from_pretrained` knows how to rename and split those tensors.
    """
    if state.keys() != network.state_dict().keys():
        converted, report = type(network).from_pretrained(
            None,
            config=network.config,
            state_dict=state,
            attn_implementation="eager",
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # so that they are in the report, with the other faults
            output_loading_info=True,
        )
        if faults := _loading_faults(report):
            raise misfit(path, faults)
        state = converted.state_dict()
    load_weights(network, state, path)


def _loading_faults(report: Mapping[str, Any]) -> str:
    """Summarise the keys that transformers found missing, unexpected or misshapen. Empty if all fit."""
    return "; ".join(
        f"{kind}: {', '.join(sorted(map(str, keys))[:NAMED_KEYS])}" for kind, keys in report.items() if keys
    )


def _timm(name: str, *, pretrained: bool, classes: int | None) -> HubModel:
    import timm

    if ":" not in name and (Path(name, "config.json").is_file() or "/" in name):
        name = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"
    network: Any = timm.create_model(name, pretrained=pretrained, num_classes=classes)
    if not network.num_classes:
        raise AdvgeomError(f"timm:{name} has no classification head. Name a model that has one.")
    config = timm.data.resolve_model_data_config(network)
    names = network.pretrained_cfg.get("label_names")
    if not isinstance(names, list):
        names = list(imagenet().values()) if network.num_classes == len(imagenet()) else None
    return HubModel(network, timm.data.create_transform(**config), names, channels=config["input_size"][0])


def _torchvision(name: str, *, pretrained: bool, classes: int | None) -> HubModel:
    from torchvision import models

    name, _, version = name.lower().partition(".")
    if name not in models.list_models(models):
        raise AdvgeomError(
            f"torchvision has no image classifier {name!r}. See torchvision.models.list_models()."
        )
    published = models.get_model_weights(name)[version.upper() or "DEFAULT"]
    names = published.meta["categories"]
    if pretrained:
        network = models.get_model(name, weights=published)
    else:
        options = _published_options(name, published.meta)
        network = models.get_model(name, num_classes=classes or len(names), **options)
    load = _load_densenet if isinstance(network, models.DenseNet) else load_weights
    return HubModel(network, published.transforms(), names, load=load)


def _published_options(name: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that torchvision gives an architecture only when it loads its own weights."""
    if name in ("googlenet", "inception_v3"):
        # Auxiliary heads answer only in training, so a checkpoint may have them or not.
        return {"transform_input": True, "init_weights": False, "aux_logits": False}
    if name.startswith("vit_"):
        return {"image_size": metadata["min_size"][0]}  # SWAG's weights are for larger images
    return {}


def _load_densenet(network: nn.Module, state: StateDict, path: Path) -> None:
    """Load a state dict that may say "norm.1" for "norm1", as torchvision's published files do."""
    renamed = {re.sub(r"(denselayer\d+\.[a-z]+)\.(\d)", r"\1\2", key): value for key, value in state.items()}
    load_weights(network, renamed, path)


HUBS = {"hf": _hugging_face, "timm": _timm, "torchvision": _torchvision}
