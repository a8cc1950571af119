"""Backward pass differentiable approximation (BPDA), with no code from the model's author."""

from advgeom.attacks.bpda.bridging import BridgedPass, run_with_bpda

__all__ = ["BridgedPass", "run_with_bpda"]
