"""The threat model: which perturbations are allowed, and how their size is measured."""

from advgeom.threat.constraints import Constraints, select_inputs
from advgeom.threat.model import ThreatModel

__all__ = ["Constraints", "ThreatModel", "select_inputs"]
