"""Lining up what was found about several models, whether just now or in their saved audits."""

from collections.abc import Mapping

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.core.errors import AdvgeomError
from advgeom.workflows.evaluation.evaluator import with_inputs

Attacks = dict[str, dict[str, Adversarial]]  # by model, and then by norm


def paired_inputs(correct: Mapping[str, Tensor]) -> Tensor:
    """Mark the compared inputs that every model gets right."""
    paired = torch.stack(list(correct.values())).all(0)
    if not paired.any():
        raise AdvgeomError(
            f"None of the {len(paired)} inputs is classified correctly by every model. "
            "Check the weights, the inputs' scale and the labels' numbering, or raise --samples."
        )
    return paired


def split_attacks(found: Attacks, correct: Mapping[str, Tensor], inputs: Tensor) -> tuple[Attacks, Attacks]:
    """Split each model's attacks into the inputs that all models get right, and its other `correct` ones."""

    def select(name: str, rows: Tensor, x: Tensor) -> dict[str, Adversarial]:
        chosen = rows[correct[name]]
        return with_inputs({norm: adv[chosen] for norm, adv in found[name].items()}, x) if len(x) else {}

    paired = paired_inputs(correct)
    shared = inputs[paired]
    return (
        {name: select(name, paired, shared) for name in found},
        {name: select(name, ~paired, inputs[correct[name] & ~paired]) for name in found},
    )


def merge_notes(notes: Mapping[str, list[str]]) -> list[str]:
    """Put each model's name before its notes, except before those that hold for all models."""
    common = set.intersection(*map(set, notes.values()))
    merged = (note if note in common else f"{name}: {note}" for name, own in notes.items() for note in own)
    return list(dict.fromkeys(merged))
