"""Where examples lie among the reference activations: exact neighbours, convex hulls, and the trace.

`tracing.trace` is the entry point. It gathers the `examples` and their controls, finds their
`neighbourhoods` at each layer, and computes the `measures` from those. To add a statistic, see `measures`.
`entangling.entanglement` starts from the same `subject`, and scores and `maps` whole sets of points.
"""

from advgeom.manifold.entanglement_result import Entanglement
from advgeom.manifold.entangling import entanglement
from advgeom.manifold.hulls import project
from advgeom.manifold.neighbour_search import neighbours
from advgeom.manifold.result import Trace
from advgeom.manifold.soft_neighbours import soft_nearest_neighbour_loss
from advgeom.manifold.tracing import trace

__all__ = [
    "Entanglement",
    "Trace",
    "entanglement",
    "neighbours",
    "project",
    "soft_nearest_neighbour_loss",
    "trace",
]
