"""One resumable training loop."""

from advgeom.training.loop import Adversary, Loss, Schedule, fit

__all__ = ["Adversary", "Loss", "Schedule", "fit"]
