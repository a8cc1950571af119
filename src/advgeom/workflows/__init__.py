"""Whole jobs, each one call: what the commands of the same names do.

In each folder, `run.py` has the public function, `result.py` what it returns and `page.py` its report.
`audit` and `compare` list their stages in `stages.py`, and take the shared ones from `evaluation`.

Here `audit`, `compare`, `harden` and `neurons` name the functions, which hide the subpackages of those names.
To reach a module, write `from advgeom.workflows.audit.run import ...`.
"""

from advgeom.loading.models import load_model
from advgeom.training.recipes import train
from advgeom.workflows.audit.advice import Recommendation
from advgeom.workflows.audit.inputs import AuditedInput
from advgeom.workflows.audit.result import Audit
from advgeom.workflows.audit.run import audit
from advgeom.workflows.audit.time_plan import TimePlan
from advgeom.workflows.compare.result import Comparison
from advgeom.workflows.compare.robustness import Robustness
from advgeom.workflows.compare.run import compare
from advgeom.workflows.demo import demo
from advgeom.workflows.evaluation.accuracy import Accuracy
from advgeom.workflows.harden.run import harden
from advgeom.workflows.layers import layers
from advgeom.workflows.neurons.populations import Populations
from advgeom.workflows.neurons.result import Neurons
from advgeom.workflows.neurons.run import neurons

__all__ = [
    "Accuracy",
    "Audit",
    "AuditedInput",
    "Comparison",
    "Neurons",
    "Populations",
    "Recommendation",
    "Robustness",
    "TimePlan",
    "audit",
    "compare",
    "demo",
    "harden",
    "layers",
    "load_model",
    "neurons",
    "train",
]
