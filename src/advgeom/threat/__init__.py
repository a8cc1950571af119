"""The threat model: which perturbations are allowed, and how their size is measured."""

from advgeom.threat.model import ThreatModel

__all__ = ["ThreatModel"]
