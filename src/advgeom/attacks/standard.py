"""The standard fixed-budget evaluation."""

import math
from dataclasses import KW_ONLY, dataclass

from advgeom.attacks.apgd import APGD
from advgeom.attacks.line_search import search_line
from advgeom.attacks.method import Method, require_norm
from advgeom.attacks.minimal import Minimal
from advgeom.attacks.square import Square
from advgeom.attacks.task import Task
from advgeom.core.validation import require_positive


@dataclass(frozen=True)
class Standard(Method):
    """The worst case per input of APGD on the cross-entropy, `Minimal`'s race, targeted APGD and Square.

    This is AutoAttack's standard suite (Croce and Hein 2020) at its usual lengths, with the race in place of
    FAB. Each attack sees only the inputs that survived those before. Robust accuracy is 1 - success.mean().
    """

    budget: float
    _: KW_ONLY
    norm: float = math.inf

    def __post_init__(self) -> None:
        require_positive("budget", self.budget, or_zero=True)
        require_norm(self.norm, 2, math.inf)

    def run(self, task: Task) -> None:
        if self.budget > 0:
            APGD(self.budget, norm=self.norm).run(task)
            if len(left := task[~task.found]):
                search_line(left, Minimal(self.norm, effort=2).race(left).perturbation, growths=6)
            APGD(self.budget, norm=self.norm, loss="dlr").run(task)
            Square(self.budget, norm=self.norm).run(task)
