"""The options of `neurons`, grouped by the stage that reads them. `neurons` documents each one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from advgeom.core.validation import require_count, require_given_counts, require_positive


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Which real inputs the neurons are shown."""

    source: Any
    label: str | None
    shape: Sequence[int] | None
    patch_size: int | None
    samples: int | None

    def __post_init__(self) -> None:
        require_given_counts(1, samples=self.samples, patch_size=self.patch_size)


@dataclass(frozen=True, kw_only=True)
class NeuronOptions:
    """Which neurons are measured."""

    depth: bool
    position: str
    count: int
    units: Sequence[int] | None

    def __post_init__(self) -> None:
        require_count("neurons", self.count)


@dataclass(frozen=True, kw_only=True)
class PlaneOptions:
    """How many planes each neuron gets, how large they are, and where they lie."""

    count: int
    scale: float | None
    around: int | None

    def __post_init__(self) -> None:
        require_count("planes", self.count)
        require_given_counts(0, around=self.around)
        if self.scale is not None:
            require_positive("scale", self.scale)
