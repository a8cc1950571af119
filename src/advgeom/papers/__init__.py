"""Reproductions of two papers, made from the public functions of the other packages."""

from advgeom.papers.result import Reproduction
from advgeom.papers.run import reproduce

__all__ = ["Reproduction", "reproduce"]
