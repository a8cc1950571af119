"""What the stages of one call of `train` share: the seed, the device, and the files that they write."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advgeom import networks
from advgeom.core.storage import PathLike, fingerprint, remove_file


class Trained(NamedTuple):
    """A trained network, and the function that measures it on held-out data."""

    network: nn.Module
    measure: Callable[[], dict[str, float]]


@dataclass(frozen=True)
class TrainingRun:
    """One network's training.

    Attributes
    ----------
    architecture
        The network's name in `networks.ARCHITECTURES`.
    seed
        The seed of the initial weights and of every random draw.
    device
        Where training runs.
    out
        The file for the trained network. Without one, no checkpoints are saved either.
    """

    architecture: str
    seed: int
    device: torch.device
    out: PathLike | None
    _checkpoints: list[Path] = field(default_factory=list, init=False)

    def checkpoint(self, tensors: dict[str, Tensor], settings: object) -> Path | None:
        """Name a stage's checkpoint after all that decides its result, so that no other run picks it up.

        The repr of `settings` is hashed. If it changes, checkpoints of earlier versions are not found.
        """
        if self.out is None:
            return None
        path = Path(f"{self.out}.{fingerprint(tensors, repr(settings))[:12]}.checkpoint")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._checkpoints.append(path)
        return path

    def finish(self, trained: Trained) -> nn.Module:
        """Measure the network, save it, delete the checkpoints, and return the network on the CPU.

        Measuring cannot cost the training. If it is killed the last checkpoint holds the final weights, and
        if it fails the network is saved all the same.
        """
        try:
            networks.describe(trained.network).update(trained.measure())
        except Exception:
            self._save(trained.network)
            raise
        self._save(trained.network)
        return trained.network.cpu()

    def _save(self, network: nn.Module) -> None:
        if self.out is not None:
            networks.save(network, self.out)
        for path in self._checkpoints:
            remove_file(path)
