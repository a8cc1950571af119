"""The tests for a model that gives only scores or labels, and so has no gradient to mask.

They ask whether the decision-based search works on it. They cannot say how far its distances are from the
true ones.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from advgeom.attacks.decision import decision_based_for
from advgeom.attacks.diagnostics.coverage import NO_EXAMPLE
from advgeom.attacks.diagnostics.findings import Finding, finding
from advgeom.attacks.diagnostics.masking import FEW_INPUTS, Rivals, repeatability_test
from advgeom.attacks.method import Method
from advgeom.attacks.result import Adversarial, share
from advgeom.attacks.run import AttackOptions, PlannedAttack

POINTS, FEWEST_POINTS = 1000, 500  # of each search: at effort 1, and at least
# While a search knows little, its distance falls with the root of its queries, so by 29% when they double.
# A larger fall shows that it is still on its way from the start.
LARGEST_FALL = 0.35


def examine_without_gradients(
    rivals: Rivals,
    x: Tensor,
    y: Tensor,
    options: AttackOptions,
    effort: float,
    known: Sequence[Adversarial],
) -> tuple[Adversarial, list[Finding]]:
    """Attack the inputs by their decisions and test the attacks. The L2 attack is returned too.

    A search that is among the `known` results is not run again.
    """
    classifier = rivals.classifier

    def result_of(method: Method) -> Adversarial:
        same = [adv for adv in known if method.describe().items() <= adv.settings.items()]
        return same[0] if same else rivals.run(x, y, method, options)

    points = max(FEWEST_POINTS, round(POINTS * effort))
    in_l2, in_linf = (decision_based_for(classifier, norm, points) for norm in (2, math.inf))
    l2, linf = result_of(in_l2), result_of(in_linf)
    other_seed = replace(options, seed=options.seed + 1)
    longer = PlannedAttack(classifier, x, y, in_l2, other_seed, l2.examples).run()
    rivals.keep_if_nearer(l2, longer)

    failed = share(~l2.success)
    detail = f"A decision-based attack with no budget fails on {failed:.0%} of the inputs."
    if failed and l2.constraints is not None:
        detail += f" {NO_EXAMPLE}"
    findings = [
        repeatability_test(classifier, l2),
        finding("unbounded attack", failed, FEW_INPUTS, detail),
        rivals.noise_test(linf),
    ]
    if l2.success.any():
        fall = float((1 - longer.distance / l2.distance)[l2.success].clamp_min(0).mean())
        detail = f"Twice the queries bring the L2 examples {fall:.0%} nearer."
        findings.append(finding("convergence", fall, LARGEST_FALL, detail))
    return l2.nearest(longer), findings
