"""Architectures by name, and the files that hold trained ones."""

from advgeom.networks.autoencoders import DivisiveNormalisation
from advgeom.networks.files import ARCHITECTURES, build, describe, load, save

__all__ = ["ARCHITECTURES", "DivisiveNormalisation", "build", "describe", "load", "save"]
