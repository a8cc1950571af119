"""The two papers, as recipes over the rest of the package."""

from advgeom.papers.result import Reproduction
from advgeom.papers.run import reproduce

__all__ = ["Reproduction", "reproduce"]
