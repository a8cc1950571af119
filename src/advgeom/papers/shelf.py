"""The finished stages of a reproduction, kept so that a second run goes on from them."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from advgeom import networks
from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.results import read_value, write_value
from advgeom.core.storage import PathLike, write_atomically
from advgeom.data import Source
from advgeom.workflows import train

RECIPE = "recipe.json"


class Shelf:
    """A folder of stages that all belong to one `recipe`: the paper, its settings and its data."""

    def __init__(self, out: PathLike, recipe: dict[str, Any], device: torch.device) -> None:
        self.out, self.device, self.seconds = Path(out), device, dict[str, float]()
        label, text = self.out / RECIPE, json.dumps(recipe, indent=2) + "\n"
        if label.exists() and label.read_text("utf-8") != text:
            raise AdvgeomError(
                f"{out} holds a run with another paper, size, seed, data or version. Choose another --out."
            )
        write_atomically(label, text)

    def keep(self, name: str, work: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The stored value of a stage. One that is missing or damaged is worked out and stored."""
        file, stage = self.out / "stages" / f"{name}.safetensors", None
        with suppress(AdvgeomError):
            stage = read_value(file, "stage")
        if stage is None:
            began = time.process_time()
            with progress(name, None):
                stage = work(*arguments, **options), round(time.process_time() - began, 2)
            write_value(file, stage, "stage")
        value, self.seconds[name] = stage
        return value

    def file(self, network: str) -> Path:
        return self.out / "networks" / f"{network}.safetensors"

    def network(self, name: str, architecture: str, data: Source, **options: Any) -> nn.Module:
        """A network as `train` makes it, in a file that the other commands take."""
        with suppress(AdvgeomError):
            return networks.load(self.file(name)).to(self.device)
        with progress(name, None):
            options |= {"out": self.file(name), "overwrite": True, "device": self.device}
            return train(architecture, data, **options).to(self.device)
