"""One resumable training loop."""

from advgeom.training.loop import Adversary, Loss, Schedule, fit, mirror_half

__all__ = ["Adversary", "Loss", "Schedule", "fit", "mirror_half"]
