"""How much work each stage does by default, and how long that will take."""

import math
import timeit
from dataclasses import dataclass

from advgeom.core.progress import console
from advgeom.models.classifier import OpenClassifier

LARGE_BYTES = 16 << 20  # of one input's activations: any ImageNet model, but no CIFAR-10 ResNet-20
LARGE_VALUES = 100_000  # of one input, for models whose activations cannot be seen
LARGE_SAMPLES = 100  # inputs that are attacked by default if a model is large
WORTH_TELLING = 120  # seconds from which a run prints an estimate
TIMED_ROWS = 256  # the most in the batch that is timed for it

# Typical passes with a gradient for one input, at an effort of 1. A pass without a gradient counts half.
ATTACK_PASSES = 120
CHECK_PASSES = 600
BOUNDARY_PASSES = 60
RUBBISH_PASSES = 40
STANDARD_PASSES = 100
SPATIAL_PASSES = 1150
DECISION_PASSES = 500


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

    def passes(self, attacked: int, attacks: int, effort: float) -> float:
        """Estimate the passes of some attacks and their check."""
        checking = CHECK_PASSES * self.check_effort * min(self.checked, attacked)
        return attacks * ATTACK_PASSES * effort * attacked + checking


def announce_duration(classifier: OpenClassifier, passes: float, references: int) -> float:
    """Return how long some passes with a gradient and a trace will take, and say so if that is long."""
    seconds = _seconds_per_input(classifier)
    attacking = 2 * passes * seconds
    tracing = references * seconds
    if attacking + tracing > WORTH_TELLING:
        trace = f" and at least {_duration(tracing)} for the trace" if tracing >= 60 else ""
        console.print(
            f"On {classifier.device}, expect roughly {_duration(attacking)} for the attacks{trace}. "
            "To shorten the run, lower --samples, --effort or --references.",
            soft_wrap=True,
        )
    return attacking + tracing


def _seconds_per_input(classifier: OpenClassifier) -> float:
    sample = classifier.sample
    batch = sample[:1].expand(min(classifier.batch_size, TIMED_ROWS), *sample.shape[1:])
    timer = timeit.Timer(lambda: float(classifier.logits(batch).sum()))
    seconds = timer.timeit(1)
    if seconds < 1:  # A short first pass is mostly setting up.
        seconds = min(timer.repeat(2, 1))
    return seconds / len(batch)


def _duration(seconds: float) -> str:
    return f"{math.ceil(seconds / 60)} min" if seconds < 7200 else f"{seconds / 3600:,.0f} h"
