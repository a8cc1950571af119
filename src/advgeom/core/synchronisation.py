"""Avoiding host synchronisation.

Reading a tensor's values is free on the CPU, and tells which work can be skipped. On a GPU the host would
wait for every queued operation. So there a step does all its work, and the attack loop reads only now and
then.
"""

import torch
from torch import Tensor

FREE_TO_READ = {"cpu"}  # the kinds of device on which reading a value makes nothing wait


def free_to_read(device: torch.device) -> bool:
    """Say whether the host can read a tensor on this device without synchronising."""
    return device.type in FREE_TO_READ


def may_have_any(mask: Tensor) -> bool:
    """Return False only if nothing in `mask` is set, and that can be known without synchronising."""
    return not free_to_read(mask.device) or bool(mask.any())


def all_set(mask: Tensor) -> bool:
    """Return True only if all of `mask` is set, and that can be known without synchronising."""
    return free_to_read(mask.device) and bool(mask.all())
