"""Where examples lie among the reference activations: exact neighbours, convex hulls, and the trace."""

from advgeom.manifold.hulls import project
from advgeom.manifold.neighbour_search import neighbours
from advgeom.manifold.result import Trace
from advgeom.manifold.tracing import trace

__all__ = ["Trace", "neighbours", "project", "trace"]
