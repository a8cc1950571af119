"""Image classifiers from Hugging Face, timm and torchvision, with their own preprocessing folded in."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.data.class_names import imagenet
from advgeom.loading.checkpoints import fill, read_checkpoint, state_for
from advgeom.models.preprocessing import Prepared

SAFE_LOADING = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
AS_PUBLISHED = {  # what torchvision sets only when it loads its own weights
    "inception_v3": {"transform_input": True, "init_weights": False},
    "googlenet": {"transform_input": True, "init_weights": False, "aux_logits": False},
}


class Offer(NamedTuple):
    network: nn.Module
    transform: Callable[[Image.Image], Tensor]  # the library's own, from a photograph to the network's input
    classes: Sequence[str] | None
    channels: int = 3


def from_hub(hub: str, name: str, weights: Path | None) -> Prepared:
    """The published model; or its architecture with `weights`, which may have another number of classes."""
    content = None if weights is None else read_checkpoint(weights)
    with _library(hub, name), torch.random.fork_rng([]):
        offer = HUBS[hub](name, weights is None, None)
        if weights is not None:
            state = state_for(offer.network, content, weights)
            key, head = list(offer.network.named_parameters())[-1]
            if key in state and state[key].shape[:1] != head.shape[:1]:
                offer = HUBS[hub](name, False, len(state[key]))._replace(classes=None)
            fill(offer.network, state, weights)
        return _prepared(offer).eval()


@contextmanager
def _library(hub: str, name: str) -> Iterator[None]:
    """Forbid unpickling, which torchvision's downloads would allow, and give failures one line."""
    before, os.environ[SAFE_LOADING] = os.environ.get(SAFE_LOADING), "1"
    try:
        yield
    except AdvgeomError:
        raise
    except Exception as error:
        cure = "Check that it names an image classifier, and that the hub can be reached."
        if isinstance(error, ImportError):
            cure = f"Install it: pip install {'transformers' if hub == 'hf' else hub}."
        came = " ".join(str(error).split())[:240]
        raise AdvgeomError(f"Loading {hub}:{name} failed ({type(error).__name__}: {came}). {cure}") from error
    finally:
        del os.environ[SAFE_LOADING]
        if before is not None:
            os.environ[SAFE_LOADING] = before


def _prepared(offer: Offer) -> Prepared:
    """Measure what the transform does to plain colours, which needs no knowledge of its many options."""
    mode, colours = "L" if offer.channels == 1 else "RGB", 255 * torch.eye(offer.channels, dtype=torch.int)
    black, *lit = (
        offer.transform(Image.new(mode, (256, 256), tuple(colour)))
        for colour in [[0] * offer.channels, *colours.tolist()]
    )
    centre = slice(None), black.shape[1] // 2, black.shape[2] // 2
    gain, order = torch.stack([(image - black)[centre] for image in lit], 1).max(1)
    mean, std, transform = -black[centre] / gain, 1 / gain, offer.transform

    def framing(image: Image.Image) -> Image.Image:
        values = (transform(image.convert(mode)).permute(1, 2, 0) * std + mean)[..., order.argsort()]
        return Image.fromarray((255 * values).round().clamp(0, 255).squeeze(2).numpy().astype(np.uint8))

    return Prepared(
        offer.network,
        mean.tolist(),
        std.tolist(),
        order=None if order.tolist() == sorted(order.tolist()) else tuple(order.tolist()),
        shape=tuple(black.shape),
        framing=framing,
        classes=offer.classes,
    )


def _hugging_face(name: str, pretrained: bool, classes: int | None) -> Offer:
    from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if classes is not None:
        config.num_labels = classes
    # A config could otherwise name an attention kernel on the hub, which is remote code too.
    options: dict[str, Any] = {
        "trust_remote_code": False,
        "attn_implementation": "eager",
        "dtype": torch.float32,
    }
    if pretrained:
        network, report = AutoModelForImageClassification.from_pretrained(
            name, output_loading_info=True, **options
        )
        if faults := {kind: sorted(map(str, keys))[:4] for kind, keys in report.items() if keys}:
            raise AdvgeomError(
                f"The weights of hf:{name} are not those of a whole image classifier ({faults}). "
                "Name a model that was trained to classify images."
            )
    else:
        network = AutoModelForImageClassification.from_config(config, **options)
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    names = [str(config.id2label[i]) for i in range(config.num_labels)]
    return Offer(
        network,
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        None if names == [f"LABEL_{i}" for i in range(len(names))] else names,
        getattr(config, "num_channels", 3),
    )


def _timm(name: str, pretrained: bool, classes: int | None) -> Offer:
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
    return Offer(network, timm.data.create_transform(**config), names, config["input_size"][0])


def _torchvision(name: str, pretrained: bool, classes: int | None) -> Offer:
    from torchvision import models

    name, _, version = name.partition(".")
    if name.lower() not in models.list_models(models):
        raise AdvgeomError(
            f"torchvision has no image classifier {name!r}. See torchvision.models.list_models()."
        )
    weights = models.get_model_weights(name)[version.upper() or "DEFAULT"]
    options = {"weights": weights} if pretrained else {} if classes is None else {"num_classes": classes}
    options = options if pretrained else options | AS_PUBLISHED.get(name.lower(), {})
    return Offer(models.get_model(name, **options), weights.transforms(), weights.meta["categories"])


HUBS = {"hf": _hugging_face, "timm": _timm, "torchvision": _torchvision}
