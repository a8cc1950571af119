"""Private streams of random numbers."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

HAS_MPS = torch.backends.mps.is_available()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators that a model may draw from, and restore them after the block.

    These are Python's, NumPy's, and torch's on the CPU and on the current CUDA or MPS device.

    Examples
    --------
    >>> with seeded(1):
    ...     first = torch.rand(3)
    >>> with seeded(1):
    ...     torch.equal(torch.rand(3), first)
    True
    """
    seed = int(seed)
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    with ExitStack() as restore:
        for generator in generators:
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        if HAS_MPS:
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        restore.callback(random.setstate, random.getstate())
        random.seed(seed)
        restore.callback(np.random.set_state, np.random.get_state())
        np.random.seed(seed % 2**32)
        yield


def generator_states() -> tuple[object, ...]:
    """Return the states of the generators that `seeded` covers. They change if anything draws from them."""
    tensors = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        tensors.append(torch.cuda.get_rng_state())
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position, *(t.numpy().tobytes() for t in tensors)
