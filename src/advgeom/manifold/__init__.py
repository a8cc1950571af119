"""Where examples lie among the reference activations: exact neighbours, convex hulls, and the trace.

`tracing.trace` is the entry point. It gathers the `examples` and their controls, finds their
`neighbourhoods` at each layer, and computes the `measures` from those. To add a statistic, see `measures`.
"""

from advgeom.manifold.hulls import project
from advgeom.manifold.neighbour_search import neighbours
from advgeom.manifold.result import Trace
from advgeom.manifold.tracing import trace

__all__ = ["Trace", "neighbours", "project", "trace"]
