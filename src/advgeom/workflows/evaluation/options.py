"""The options that `audit` and `compare` share, in three groups. `audit` documents each of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from advgeom.core.errors import AdvgeomError
from advgeom.core.storage import PathLike
from advgeom.core.validation import require_given_counts, require_positive
from advgeom.data.limits import Rules, Units
from advgeom.loading.data_matching import AutoBounds, Names
from advgeom.loading.models import Statistic
from advgeom.models.devices import Device, as_device
from advgeom.models.outputs import Selector
from advgeom.threat.model import ChannelAxis


@dataclass(frozen=True)
class ModelOptions:
    """How every model of a run is loaded, read and run."""

    mean: Statistic
    std: Statistic
    output: Selector
    eot_samples: int | None
    dropout: bool
    device: Device
    batch_size: int | None
    reject: Any = None
    multi_label: bool = False
    threshold: Any = None

    def __post_init__(self) -> None:
        require_given_counts(1, eot_samples=self.eot_samples, batch_size=self.batch_size)
        as_device(self.device)


@dataclass(frozen=True)
class DataOptions:
    """How the data is read, and which inputs are valid."""

    shape: Sequence[int] | None
    classes: Names
    label: str | None
    bounds: AutoBounds
    levels: int | None
    channel_axis: ChannelAxis
    units: Units | None = None
    constraints: Rules = None
    mask: PathLike | None = None

    def __post_init__(self) -> None:
        if self.units not in (None, "std", "raw"):
            raise AdvgeomError(f'units is {self.units!r}, but must be "std" or "raw".')
        if self.mask is not None and not isinstance(self.mask, str | os.PathLike):
            raise AdvgeomError("mask names a file. Pass an array as constraints=Constraints(mask=...).")


@dataclass(frozen=True)
class RunOptions:
    """How much work a run does, and its seed."""

    samples: int | None
    effort: float
    references: int | None
    k: int | None
    seed: int

    def __post_init__(self) -> None:
        require_given_counts(1, samples=self.samples, k=self.k)
        require_given_counts(0, references=self.references, seed=self.seed)
        require_positive("effort", self.effort)
