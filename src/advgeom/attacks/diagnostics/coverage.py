"""Tests on every input of the attacks that a run reports."""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from advgeom.attacks.diagnostics.findings import Finding, finding
from advgeom.attacks.result import Adversarial, share

TROUBLED_SHARE = 0.1  # of inputs that may need rescuing before the search itself is in doubt
POSSIBLE_FALL = 0.15  # published robust networks stay under half of this at the default effort
NO_EXAMPLE = (
    "The rules may leave such an input no example at all. Loosen them to see whether that is the cause."
)


def cover_attacks(attacks: Mapping[str, Adversarial], *, gradients: bool) -> Iterator[Finding]:
    """Count the failures, fallbacks and rejected candidates of attacks on the same inputs.

    `gradients` says whether the model should have them.
    """
    results = list(attacks.values())
    failed = _any_of(result.failed for result in results)
    names = ", ".join(name for name, result in attacks.items() if result.failed.any())
    detail = f"The attacks failed on {int(failed.sum()):,} of {len(failed):,} inputs"
    detail += f" ({names}), whose robustness is therefore unknown." if names else "."
    if any(one.budget == math.inf and one.constraints is not None and one.failed.any() for one in results):
        detail += f" {NO_EXAMPLE}"
    yield finding("failed attacks", share(failed), 0, detail)

    if gradients:
        rescued = share(_any_of(result.no_gradient for result in results))
        detail = f"An attack met no gradient at all on {rescued:.0%} of the inputs."
        yield finding("inputs without a gradient", rescued, TROUBLED_SHARE, detail)

    rejected = share(_any_of(result.rejected for result in results))
    detail = f"The model rejected the search's first candidate for {rejected:.0%} of the inputs."
    yield finding("rejected candidates", rejected, TROUBLED_SHARE, detail)

    yield from convergence("convergence on all inputs", attacks)

    if bounded := [result for result in results if result.budget < math.inf]:
        missed = max(share(_missed(result, results)) for result in bounded)
        detail = f"A fixed-budget attack missed a known example on {missed:.0%} of the inputs."
        yield finding("missed examples", missed, TROUBLED_SHARE, detail)


def convergence(name: str, attacks: Mapping[str, Adversarial]) -> Iterator[Finding]:
    """Judge by any independent starts how far the minimal attacks' distances may still fall."""
    falls = {
        key: result.possible_fall for key, result in attacks.items() if not math.isnan(result.possible_fall)
    }
    if falls:
        worst = max(falls, key=lambda key: falls[key])
        detail = f"By independent starts, the distances may still fall by {falls[worst]:.1%} ({worst})."
        yield finding(name, falls[worst], POSSIBLE_FALL, detail)


def _missed(result: Adversarial, others: Iterable[Adversarial]) -> Tensor:
    """Mark the inputs where `result` failed, and an attack with the same goal succeeded in its budget."""
    found = (other.fooled_within(result.budget, result.norm) for other in others if _same_goal(result, other))
    return ~result.success.cpu() & _any_of(found)


def _same_goal(first: Adversarial, second: Adversarial) -> bool:
    same_aim = (first.targets is None) == (second.targets is None)
    return same_aim and first.settings.get("confidence") == second.settings.get("confidence")


def _any_of(masks: Iterable[Tensor | None]) -> Tensor:
    recorded = [mask.cpu() for mask in masks if mask is not None]
    return torch.stack(recorded).any(0) if recorded else torch.tensor([False])
