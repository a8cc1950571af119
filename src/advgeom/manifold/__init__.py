"""Where examples lie among the reference activations: exact neighbours, convex hulls, and the trace."""

from advgeom.manifold.result import Trace

__all__ = ["Trace"]
