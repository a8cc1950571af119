"""Training the reference networks, in one loop that can resume after an interruption."""

from advgeom.training.loop import Adversary, Loss, Schedule, fit

__all__ = ["Adversary", "Loss", "Schedule", "fit"]
