"""Saving and restoring the state of an unfinished training loop."""

from collections import defaultdict
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import console
from advgeom.core.storage import read_tensors, write_tensors


def save(path: Path, network: nn.Module, optimiser: Optimizer, step: int) -> None:
    """Write the weights and the optimiser's state after `step` steps."""
    tensors = {f"network/{name}": value for name, value in network.state_dict().items()}
    for index, state in optimiser.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": value for name, value in state.items()}
    write_tensors(path, tensors, {"kind": "checkpoint", "step": step})


def restore(path: Path, network: nn.Module, optimiser: Optimizer) -> int:
    """Load the weights and the optimiser's state, and return the number of steps already taken.

    A damaged checkpoint counts as missing, as a damaged chunk does, and training starts from step 0.
    """
    if not path.exists():
        return 0
    try:
        tensors, header = read_tensors(path)
    except AdvgeomError:
        console.print(f"{path} cannot be read, so training starts again.", soft_wrap=True)
        return 0
    groups: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        group, name = key.split("/", 1)
        groups[group][name] = value
    network.load_state_dict(groups.pop("network"))
    state = {int(index): values for index, values in groups.items()}
    optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
    return header["step"]
