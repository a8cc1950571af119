"""How much work each stage does by default."""

import math
from dataclasses import dataclass

from advgeom.models.classifier import OpenClassifier

LARGE_BYTES = 16 << 20  # of one input's activations: any ImageNet model, but no CIFAR-10 ResNet-20
LARGE_VALUES = 100_000  # of one input, for models whose activations cannot be seen
LARGE_SAMPLES = 100  # inputs that are attacked by default if a model is large
TRACE_CONTROLS = 100  # rows of each set in an audit's trace that get controls
TRACE_CONTROLS_IF_LARGE = 16
# The examples of each set whose entanglement is measured, and the references among which they lie. The cost
# grows with the square of their sum.
ENTANGLED = 100, 500
ENTANGLED_IF_LARGE = 16, 100


def is_large(classifier: OpenClassifier) -> bool:
    """Say whether a model gets smaller defaults. This counts and never times, so all machines agree."""
    return classifier.row_bytes >= LARGE_BYTES or classifier.sample[0].numel() >= LARGE_VALUES


@dataclass(frozen=True)
class Plan:
    """The size of the stages around the attacks.

    Attributes
    ----------
    checked, check_effort
        The inputs that `check` tests, and its effort.
    gradient_free_steps
        The queries per input of the search that runs where gradients are masked.
    boundaries
        The examples of each attack at which the boundary's curvature is measured.
    rubbish
        The examples that are grown from each kind of noise.
    """

    checked: int = 32
    check_effort: float = 1
    gradient_free_steps: int = 2000
    boundaries: int = 32
    rubbish: int = 200

    @staticmethod
    def of(large: bool, attacked: int, effort: float) -> "Plan":
        """Return the usual plan, or for a large model one that is in proportion to the attacked inputs."""
        usual = Plan()
        if not large:
            return usual
        return Plan(
            checked=min(usual.checked, math.ceil(attacked / 4)),
            check_effort=min(usual.check_effort, effort),
            gradient_free_steps=max(1, round(usual.gradient_free_steps / 8 * effort)),
            boundaries=min(usual.boundaries, math.ceil(attacked / 16)),
            rubbish=min(usual.rubbish, math.ceil(attacked / 8)),
        )
