"""What became of each compared input at one budget, by all the evidence that a run has on one model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.core.results import Result
from advgeom.report import words
from advgeom.report.intervals import Interval, share_interval
from advgeom.threat.norms import NAMES, NORMS
from advgeom.verification import Certificate
from advgeom.workflows.evaluation.accuracy import Accuracy

VERIFIER = "verifier"  # the name under which the examples that a proof has found are counted
PIXEL_LEVELS = 255


class Evidence(NamedTuple):
    """An attack on the compared inputs in the mask `rows`. `name` replaces the names in its `broken_by`."""

    rows: Tensor
    adv: Adversarial
    name: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Robustness(Result):
    """One model at one budget, with an entry for each compared input. Shares come with 95% intervals.

    Attributes
    ----------
    norm, budget
        The norm's name, such as "linf", and the largest distance that counts.
    correct
        Whether the model gets the clean input right.
    broken_by
        The attack that fooled the model on a correct input within the budget, or None.
    proven
        Whether it is proven that no example lies within the budget. It is None if there are no proofs.
    failed
        Whether an input stands only because the attack at this budget had no gradient, or was rejected.
    single_pass
        For a stochastic model, its answers on the examples within the budget and on the other inputs.
    """

    norm: str
    budget: float
    correct: Tensor
    broken_by: list[str | None]
    proven: Tensor | None
    failed: Tensor
    single_pass: Accuracy | None = None

    @staticmethod
    def of(
        correct: Tensor,
        evidence: Sequence[Evidence],
        certificate: Certificate | None,
        norm: str,
        budget: float,
    ) -> "Robustness":
        """Count every example within a budget, whichever attack found it and whatever norm that was in.

        An input goes to the first attack that has such an example. Those that ran at a budget in this norm
        come first, and the others follow in their order.
        """

        def at_budget(one: Evidence) -> bool:
            return NAMES[one.adv.norm] == norm and one.adv.budget < torch.inf

        broken_by: dict[int, str] = {}
        failed = torch.zeros_like(correct)
        for one in sorted(evidence, key=at_budget, reverse=True):
            fooled = one.adv.fooled_within(budget, NORMS[norm]).tolist()
            for row, hit, name in zip(
                one.rows.nonzero()[:, 0].tolist(), fooled, one.adv.broken_by, strict=True
            ):
                if hit:
                    broken_by.setdefault(row, one.name or name or one.adv.settings["method"])
            if at_budget(one):
                failed[one.rows] |= one.adv.failed
        for row in (
            [] if certificate is None else (correct & (certificate.distance <= budget)).nonzero().tolist()
        ):
            broken_by.setdefault(row[0], VERIFIER)
        names = [broken_by.get(row) for row in range(len(correct))]
        standing = correct & torch.tensor([name is None for name in names])
        # On levels, an example counts as within the budget even if rounding puts it just outside.
        proven = None if certificate is None else certificate.verified_within(budget) & standing
        failed &= standing if proven is None else standing & ~proven
        return Robustness(
            norm=norm, budget=budget, correct=correct, broken_by=names, proven=proven, failed=failed
        )

    @property
    def standing(self) -> Tensor:
        """Whether the model gets each input right, and no attack fooled it within the budget."""
        return self.correct & torch.tensor([name is None for name in self.broken_by])

    @property
    def clean(self) -> Interval:
        """The accuracy on the compared inputs, without an attack."""
        return share_of(self.correct)

    @property
    def robust(self) -> Interval:
        """The share of inputs that are `standing`. The true robust accuracy is at most this."""
        return share_of(self.standing)

    @property
    def certified(self) -> Interval | None:
        """The share of inputs that are `proven`. The true robust accuracy is at least this."""
        return None if self.proven is None else share_of(self.proven)

    @property
    def broken(self) -> dict[str, float]:
        """The share of all compared inputs that each attack broke. They add up to clean less robust."""
        counts = Counter(name for name in self.broken_by if name is not None)
        return {name: count / len(self.correct) for name, count in counts.most_common()}

    @property
    def budget_text(self) -> str:
        """The budget as a paper gives it: as a fraction of 255 if it is one and has no short decimal form."""
        steps = self.budget * PIXEL_LEVELS
        if self.budget != round(self.budget, 4) and abs(steps - round(steps)) < 1e-9 * steps:
            return f"{round(steps)}/{PIXEL_LEVELS}"
        return f"{self.budget:g}"

    @property
    def title(self) -> str:
        """The norm and the budget, for a reader."""
        return f"{words.NORMS[self.norm]} {self.budget_text}"

    def columns(self) -> dict[str, Tensor | list[Any]]:
        proofs = {} if self.proven is None else {"proven": self.proven}
        return {"correct": self.correct, "robust": self.standing, "broken_by": self.broken_by, **proofs}

    def summary(self) -> dict[str, Any]:
        """Return the shares, each with its interval."""
        single_pass = self.single_pass and self.single_pass.single_pass
        shares = {"clean": self.clean, "robust": self.robust, "certified": self.certified}
        return {
            "norm": self.norm,
            "budget": self.budget,
            **{f"{name}_accuracy": share and share._asdict() for name, share in shares.items()},
            "single_pass_accuracy": single_pass._asdict() if single_pass else None,
            "attack_failed": int(self.failed.sum()) / len(self.failed),
            "broken_by": self.broken,
        }


def share_of(mask: Tensor) -> Interval:
    """Return the share of a mask that is set, with its exact 95% interval."""
    return share_interval(int(mask.sum()), len(mask))


def described(evidence: Sequence[Evidence]) -> list[dict[str, Any]]:
    """List each attack's method and options once, as `settings["models"]` records them."""
    of_the_run = {"temperature", "bounds", "levels", "channel_axis", "constraints", "rules", "seed"}
    left_out = of_the_run | {"access", "classes", "reject"}  # These describe the model.
    every = [
        {key: value for key, value in one.adv.settings.items() if key not in left_out and value is not None}
        for one in evidence
    ]
    return [options for place, options in enumerate(every) if options not in every[:place]]
