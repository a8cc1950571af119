"""Architectures by name, and the files that hold trained ones."""

from advgeom.networks.autoencoders import DivisiveNormalisation
from advgeom.networks.files import ARCHITECTURES, build, describe, load, save
from advgeom.networks.populations import LearnedNormalisation

__all__ = [
    "ARCHITECTURES",
    "DivisiveNormalisation",
    "LearnedNormalisation",
    "build",
    "describe",
    "load",
    "save",
]
