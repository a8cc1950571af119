"""Whole jobs, each one call: what the commands of the same names do."""

from advgeom.workflows.audit import audit
from advgeom.workflows.audit_result import Audit
from advgeom.workflows.compare import compare
from advgeom.workflows.compare_result import Comparison
from advgeom.workflows.demo import demo
from advgeom.workflows.layers import layers
from advgeom.workflows.models import load_model
from advgeom.workflows.neurons import neurons
from advgeom.workflows.neurons_result import Neurons
from advgeom.workflows.train import train

__all__ = [
    "Audit",
    "Comparison",
    "Neurons",
    "audit",
    "compare",
    "demo",
    "layers",
    "load_model",
    "neurons",
    "train",
]
