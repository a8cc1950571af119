"""How much of each stage an audit does by default, and what that will cost."""

import math
import timeit
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advgeom.core.progress import console
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier, open_classifier

LARGE_BYTES, LARGE_VALUES = 16 << 20, 100_000  # of one input's activations, and its values
LARGE_SAMPLES = 100
CALIBRATION_INPUTS = 100, 5000  # the fewest held-out inputs worth using, and the most
WORTH_TELLING = 120  # seconds
# Typical passes with a gradient per input, at an effort of 1. One without a gradient counts half.
ATTACK, CHECK, BOUNDARY, RUBBISH, STANDARD = 120, 600, 60, 40, 100


def is_large(net: OpenClassifier) -> bool:
    """By counting, never by timing, so that every machine settles on the same run."""
    return net.row_bytes >= LARGE_BYTES or net.sample[0].numel() >= LARGE_VALUES


def draw_rows(size: int, samples: int, notes: list[str], large: bool) -> tuple[Tensor, Tensor]:
    """The test rows to audit, drawn at random because test sets may be sorted, and those to calibrate on."""
    order, (least, most) = torch.randperm(size), CALIBRATION_INPUTS
    most = most // 10 if large else most
    held_out = order[samples : samples + most]
    if len(held_out) < least:
        held_out = order[-most:]
        notes.append(
            f"Fewer than {least} test inputs are left over, so confidence is calibrated on the audited ones."
        )
    return order[:samples].sort().values, held_out


@dataclass(frozen=True)
class Plan:
    """The size of the stages around the attacks. For a large model they shrink with the attacked inputs."""

    checked: int = 32
    check_effort: float = 1
    strengthening: int = 2000  # steps without gradients, where the check fails
    boundaries: int = 32
    rubbish: int = 200

    @staticmethod
    def of(large: bool, attacked: int, effort: float) -> "Plan":
        if not large:
            return Plan()
        return Plan(
            checked=min(32, math.ceil(attacked / 4)),
            check_effort=min(1, effort),
            strengthening=max(1, round(250 * effort)),
            boundaries=min(32, math.ceil(attacked / 16)),
            rubbish=min(200, math.ceil(attacked / 8)),
        )

    @property
    def checking(self) -> dict[str, Any]:
        return {"samples": self.checked, "effort": self.check_effort}

    def passes(self, attacked: int, attacks: int, effort: float) -> float:
        """For the attacks, their check and their boundaries."""
        each = ATTACK * effort * attacked
        return (
            attacks * each
            + BOUNDARY * min(self.boundaries, attacked)
            + CHECK * self.check_effort * min(self.checked, attacked)
        )


def announce(model: Model, x: Tensor, passes: float, references: int, **running: Any) -> None:
    """Say on standard error how long this many passes and a trace will take, unless that is short."""
    with open_classifier(model, x[:2], **running) as net:
        batch = x[:1].expand(min(net.batch_size, 256), *x.shape[1:])
        timer = timeit.Timer(lambda: float(net.logits(batch).sum()))
        if (seconds := timer.timeit(1)) < 1:  # a short first pass is mostly setting up
            seconds = min(timer.repeat(2, 1))
        seconds /= len(batch)
    rest, trace = 2 * passes * seconds, references * seconds
    if rest + trace > WORTH_TELLING:
        tracing = f" and at least {_spoken(trace)} for the trace" if trace >= 60 else ""
        console.print(
            f"On {net.device}, expect roughly {_spoken(rest)} for the attacks{tracing}. "
            "To shorten the run, lower --samples, --effort or --references.",
            soft_wrap=True,
        )


def _spoken(seconds: float) -> str:
    return f"{math.ceil(seconds / 60)} min" if seconds < 7200 else f"{seconds / 3600:,.0f} h"
