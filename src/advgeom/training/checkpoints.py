"""Saving and restoring the state of an unfinished training loop."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import console
from advgeom.core.results import read_value, write_value
from advgeom.runtime.team import Team

KIND = "training state"
# The least time between checkpoints, so that a kill loses little.
SAVE_SECONDS = 10.0
# The time between checkpoints is also this many times that of writing one, which matters for a large model.
SAVE_RATIO = 50


class Stateful(Protocol):
    """A part of a training run that changes as it goes, such as the optimiser."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state, as containers of tensors and plain values."""

    def load_state_dict(self, state: dict[str, Any], /) -> Any:
        """Go on from a state that `state_dict` returned."""


class Weights:
    """The tensors of a network's state. Training leaves its other state alone, and no file could hold it."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network

    def state_dict(self) -> dict[str, Tensor]:
        """Return the network's own tensors by name."""
        return {name: value for name, value in self.network.state_dict().items() if isinstance(value, Tensor)}

    def load_state_dict(self, state: dict[str, Tensor], /) -> None:
        """Copy values into the network's tensors, which keep their type, device and layout."""
        whole = self.network.state_dict()
        whole.update(state)
        self.network.load_state_dict(whole)


class Checkpoint:
    """The file that holds the state of a run. Workers all have the same state, so only the leader uses it."""

    def __init__(self, path: Path, parts: Mapping[str, Stateful], team: Team | None) -> None:
        self.path = path
        self.parts = parts
        self.team = team
        self.leads = team is None or team.rank == 0
        self.next_save = time.monotonic() + SAVE_SECONDS

    def restore(self) -> int:
        """Load every part, and return the number of steps already taken."""
        saved = self._read() if self.leads else None
        if self.team is not None:
            saved = self.team.exchange(saved)[0]
        if saved is None:
            return 0
        for name, part in self.parts.items():
            part.load_state_dict(saved[name])
        return saved["step"]

    def save_if_due(self, step: int, *, last: bool) -> None:
        """Write the state after `step` steps, if enough time has passed or the run is over."""
        start = time.monotonic()
        if self.leads and (last or start >= self.next_save):
            states = {name: part.state_dict() for name, part in self.parts.items()}
            write_value(self.path, {**states, "step": step}, KIND)
            end = time.monotonic()
            self.next_save = end + max(SAVE_SECONDS, SAVE_RATIO * (end - start))

    def _read(self) -> dict[str, Any] | None:
        """Read the file. A damaged one counts as missing, as a damaged chunk does."""
        if not self.path.exists():
            return None
        try:
            return read_value(self.path, KIND)
        except AdvgeomError:
            console.print(f"{self.path} cannot be read, so training starts again.", soft_wrap=True)
            return None
