"""The state of an unfinished training run."""

from collections import defaultdict
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from advgeom.core.storage import read_tensors, write_tensors


def save(path: Path, network: nn.Module, optimiser: Optimizer, step: int) -> None:
    tensors = {f"network/{name}": value for name, value in network.state_dict().items()}
    for index, state in optimiser.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": value for name, value in state.items()}
    write_tensors(path, tensors, {"kind": "checkpoint", "step": step})


def restore(path: Path, network: nn.Module, optimiser: Optimizer) -> int:
    """Load the weights and the optimiser's state, and return the number of steps already taken."""
    tensors, header = read_tensors(path)
    parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        part, name = key.split("/", 1)
        parts[part][name] = value
    network.load_state_dict(parts.pop("network"))
    state = {int(index): values for index, values in parts.items()}
    optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
    return header["step"]
