"""When the host may look at a tensor.

On the CPU that is free, and tells which work can be skipped. On a GPU the host would wait for every queued
operation, so there a step does all its work unseen, and the loop looks only now and then.
"""

import torch
from torch import Tensor

AT_HAND = {"cpu"}


def at_hand(device: torch.device) -> bool:
    return device.type in AT_HAND


def possibly(mask: Tensor) -> bool:
    """False only if nothing in `mask` is set, and that can be known without waiting."""
    return not at_hand(mask.device) or bool(mask.any())


def next_look(steps: int) -> int:
    """The step after which to look again. Finished rows then waste at most a quarter of the passes so far."""
    return steps + min(max(4, steps // 4), 64)
