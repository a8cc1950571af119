"""Private streams of random numbers."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators that a model may draw from, and restore them afterwards.

    These are torch's on the CPU and on the current GPU, Python's and NumPy's.
    """
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
                generator.manual_seed(int(seed))
            random.seed(int(seed))
            np.random.seed(int(seed) % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
