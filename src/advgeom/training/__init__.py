"""One training loop that can resume after an interruption, for the reference networks and for `harden`."""

from advgeom.training.loop import Adversary, Batch, Loss, Schedule, Supervisor, fit

__all__ = ["Adversary", "Batch", "Loss", "Schedule", "Supervisor", "fit"]
