"""`Minimal`, the search for the smallest perturbation, and its parts."""

from advgeom.attacks.minimal.method import Minimal

__all__ = ["Minimal"]
