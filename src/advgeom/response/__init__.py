"""The geometry of neurons' responses: curvature, selectivity, and how attacks cross their contours."""

from advgeom.response.atoms import plot_dictionary
from advgeom.response.attack_iterates import classifier_attack, neuron_attack
from advgeom.response.battery import Battery
from advgeom.response.boundary import Boundary, boundary_curvature
from advgeom.response.paths import AttackPaths, project_paths
from advgeom.response.planes import curvature, population_curvature
from advgeom.response.preferred import preferred_stimuli
from advgeom.response.principal import PrincipalCurvatures, principal_curvatures
from advgeom.response.results import Curvature, Reason
from advgeom.response.selective import Selectivity, selectivity
from advgeom.response.views import at_layer, margins

__all__ = [
    "AttackPaths",
    "Battery",
    "Boundary",
    "Curvature",
    "PrincipalCurvatures",
    "Reason",
    "Selectivity",
    "at_layer",
    "boundary_curvature",
    "classifier_attack",
    "curvature",
    "margins",
    "neuron_attack",
    "plot_dictionary",
    "population_curvature",
    "preferred_stimuli",
    "principal_curvatures",
    "project_paths",
    "selectivity",
]
