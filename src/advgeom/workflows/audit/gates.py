"""The thresholds by which an audit fails a build. None of them gains anything from an attack's failure."""

import numbers
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from advgeom.attacks.result import median, share
from advgeom.core.errors import AdvgeomError
from advgeom.threat.norms import NAMES
from advgeom.workflows.evaluation.proofs import proven_safe
from advgeom.workflows.evaluation.rules import Rules
from advgeom.workflows.evaluation.verdict import Verdict

if TYPE_CHECKING:
    from advgeom.workflows.audit.result import Audit

GATE_ROUNDING = 1e-5  # the share by which a measure may miss its limit: 8/255 is that only up to rounding


def share_names(*, budget: bool, spatial: bool) -> list[str]:
    """List the accuracies that an audit measures, with or without a budget and the spatial attack."""
    within_budget = ["robust_accuracy", "certified_accuracy"] if budget else []
    return ["accuracy", *within_budget, *(["spatial_accuracy"] if spatial else [])]


def require_measured(
    least: Mapping[str, float], shares: Collection[str], attacks: Collection[str], rules: Rules
) -> None:
    """Refuse a threshold on what an audit does not measure, and a distance whose units are not named."""
    for name, limit in least.items():
        if name not in shares and name not in attacks:
            raise AdvgeomError(f"This audit has no {name!r}. Choose from: {', '.join([*shares, *attacks])}.")
        if not isinstance(limit, numbers.Real):
            raise AdvgeomError(f"The threshold on {name} is {limit!r}, but must be a number.")
        if name in attacks:
            rules.require_named_units(f"The threshold on {name}")


def shortfalls(audit: "Audit", least: Mapping[str, float]) -> list[str]:
    """Give a sentence for each test of the check that failed, and for each measure below its least value."""
    shares = share_names(budget=audit.standard is not None, spatial=audit.spatial is not None)
    require_measured(least, shares, audit.attacks, audit.rules)
    reasons = Verdict.of(audit.check).shortfalls()
    for name, limit in least.items():
        value, unknown = gated(audit, name)
        if not value >= limit * (1 - GATE_ROUNDING):
            counted = f" The attacks failed on {unknown:,} inputs, which count as 0." if unknown else ""
            if name == "certified_accuracy" and audit.why_uncertified:
                counted = f" There are no proofs, because {audit.why_uncertified}."
            reasons.append(f"{name} is {value:.6g}, below {limit:.6g}.{counted}")
    return reasons


def gated(audit: "Audit", name: str) -> tuple[float, int]:
    """Return the value that a threshold is held against, and on how many of its inputs the attacks failed."""
    if name == "accuracy":
        return audit.test_answers.lowest, 0
    if name == "spatial_accuracy" and audit.spatial is not None:
        return share(audit.spatial.withstood & ~audit.spatial.failed), int(audit.spatial.failed.sum())
    if name in audit.attacks:
        distances = audit.nearest(NAMES[audit.attacks[name].norm])
        unknown = distances.isinf() & ~proven_safe([audit.certificate], audit.attacked)
        return median(distances.masked_fill(unknown, 0)), int(unknown.sum())
    assert audit.standard is not None and audit.robust is not None
    if name == "certified_accuracy":
        return audit.certified_accuracy(audit.standard.budget), 0
    unknown = audit.robust.clone()
    unknown[audit.attacked] &= audit.standard.failed
    if audit.standard_target_class is not None:
        unknown[audit.in_target_class] &= audit.standard_target_class.failed
    if audit.certificate is not None:  # A proof needs no attack to have worked.
        unknown &= ~audit.certificate.verified_within(audit.standard.budget)
    value = share(audit.robust & ~unknown)
    if audit.within_budget is not None:
        value = min(value, audit.within_budget.lowest)
    return value, int(unknown.sum())
