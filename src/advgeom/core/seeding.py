"""Private streams of random numbers."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

HAS_MPS = torch.backends.mps.is_available()


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators that a model may draw from, and restore them after the block.

    These are Python's, NumPy's, and torch's on the CPU and on one GPU.

    Parameters
    ----------
    seed
        The seed of all of them.
    device
        Where the model runs. By default the GPU is the current one.

    Examples
    --------
    >>> with seeded(1):
    ...     first = torch.rand(3)
    >>> with seeded(1):
    ...     torch.equal(torch.rand(3), first)
    True
    """
    with ExitStack() as restore:
        for generator in _generators(device):
            restore.callback(generator.set_state, generator.get_state())
        if HAS_MPS:
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        seed_torch(seed, device)
        random.seed(int(seed))
        np.random.seed(int(seed) % 2**32)
        yield


def generator_states() -> tuple[object, ...]:
    """Return the states of the generators that `seeded` covers. They change if anything draws from them."""
    tensors = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        tensors.append(torch.cuda.get_rng_state())
    if HAS_MPS:
        tensors.append(torch.mps.get_rng_state())
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position, *(t.numpy().tobytes() for t in tensors)


def seed_torch(seed: int, device: torch.device | None = None) -> None:
    """Seed torch's generators anew inside `seeded`. Unlike `torch.manual_seed`, this spares other GPUs."""
    for generator in _generators(device):
        generator.manual_seed(int(seed))
    if HAS_MPS:
        torch.mps.manual_seed(int(seed))


def _generators(device: torch.device | None) -> list[torch.Generator]:
    if not torch.cuda.is_initialized():
        return [torch.default_generator]
    index = torch.cuda.current_device()
    if device is not None and device.type == "cuda" and device.index is not None:
        index = device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]
