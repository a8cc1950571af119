"""Choosing the device on which a workflow runs a model."""

import copy
import warnings
from itertools import chain

import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError, AdvgeomWarning, cause
from advgeom.models.borrowing import Model, borrowed, placement

Device = str | torch.device


def as_device(device: Device) -> torch.device | None:
    """A device that exists here. "auto" is the current CUDA GPU, or None if there is none."""
    if device == "auto":
        return as_device("cuda") if torch.cuda.is_available() else None
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise AdvgeomError(f"Device {device!r} cannot be used ({cause(error)}). Pass auto or cpu.") from error


def placed(model: Model, device: Device, sample: Tensor) -> Model:
    """`model` if it is on `device`, or else a copy there: the user's own module never moves.

    With "auto", these stay where they are: a function, a module on a GPU, and one that fails on the GPU.
    """
    there, here = as_device(device), placement(model, sample)[0]
    settled = here.type != "cpu" or not isinstance(model, nn.Module)
    if there in (None, here) or (device == "auto" and settled):
        return model
    if not isinstance(model, nn.Module):
        raise AdvgeomError(f"A function cannot be moved to {there}. Pass its nn.Module, or device='auto'.")
    try:
        with torch.inference_mode(False):
            twins = {id(t): _moved(t, there) for t in chain(model.parameters(), model.buffers())}
            twin = copy.deepcopy(model, twins).to(there)  # TorchScript and RNNs still need `to`
        with borrowed(twin):
            twin(sample[:2].to(*placement(twin, sample), copy=True))
    except Exception as error:  # any model may be here
        problem = f"The model cannot be run on {there} ({cause(error)})."
        if device != "auto":
            raise AdvgeomError(f"{problem} Keep all its tensors in parameters and buffers.") from error
        warnings.warn(f"{problem} It stays on the CPU.", AdvgeomWarning, stacklevel=3)
        return model
    return twin


def _moved(tensor: Tensor, device: torch.device | None) -> Tensor:
    values = tensor.detach().to(device, copy=True)
    return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values
