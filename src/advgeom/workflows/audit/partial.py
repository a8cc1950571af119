"""partial.html, which shows what a long audit has found so far.

It is a page for people. No file that a gate could read is written before the audit has finished.
"""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.attacks.result import median, share
from advgeom.attacks.run import Outcome, PlannedAttack
from advgeom.core.progress import console
from advgeom.core.storage import PathLike, write_atomically
from advgeom.report import words
from advgeom.report.intervals import Interval, share_interval
from advgeom.runtime.folder import SUMMARY
from advgeom.runtime.runner import Runner
from advgeom.runtime.stages import Stages
from advgeom.threat.norms import NAMES
from advgeom.workflows.audit.attacking import Attacker
from advgeom.workflows.audit.summary import WEAKEST

PARTIAL = "partial.html"
EARLIER_SUMMARY = "summary.earlier.json"
TEMPLATE = Path(__file__).with_name(PARTIAL)
LONG = 15  # seconds that an audit has taken or is expected to take, from which it writes the page
WRITING_SHARE = 0.01  # of the audit's time, beyond which a new batch does not refresh the page ...
WRITING_SECONDS = 1  # ... with this much more, so that the batches of a resumed run all show at once


class Row(NamedTuple):
    """One attack so far: how many inputs it has finished and fooled, and their median distance."""

    attack: str
    finished: int
    fooled: int
    median: float


class PartialPage:
    """Collects the attacks' batches as they end, and keeps the page up to date.

    Parameters
    ----------
    out
        The audit's folder. With None, and in every worker but the first, nothing is collected or written.
    model
        What the page calls the model.
    attacker
        Holds the attacks, and the inputs that they run on.
    stage
        The audit's stages. The page is refreshed as each of them begins.
    expected
        The estimated seconds of the whole audit.
    """

    def __init__(
        self, out: PathLike | None, model: str, attacker: Attacker, stage: Stages, expected: float
    ) -> None:
        self.out = Path(out) if out is not None and Runner.current().leads else None
        self.model = model
        self.attacker = attacker
        self.stage = stage
        self.expected = expected
        rows = int(attacker.evaluator.attacked.sum())
        # NaN marks an input that is still to be attacked, and infinity one that was not fooled.
        self.distances = {name: torch.full((rows,), math.nan) for name in attacker.all_methods}
        self.tried = torch.zeros(rows, dtype=torch.bool)  # within the budget
        self.lost = torch.zeros(rows, dtype=torch.bool)
        self.doing = ""
        self.has_batches = False
        self.is_announced = False
        self.writing_seconds = 0.0
        stage.on_begin.append(self._begin)

    def add(self, name: str, attack: PlannedAttack, rows: Tensor, outcome: Outcome) -> None:
        """Take in one batch of an attack."""
        if self.out is None or name not in (*self.distances, "budget"):
            return
        threat, found = attack.threat[rows], outcome["success"]
        perturbation = threat.perturbation(threat.flatten(attack.x[rows]), threat.flatten(outcome["points"]))
        distance = threat.distance(perturbation)
        if name in self.distances:
            self.distances[name][rows] = distance.cpu().float().where(found, math.inf)
        standard = self.attacker.options.standard
        is_plain = attack.targets is None and attack.options.confidence is None
        if standard is not None and is_plain and threat.norm == standard.norm:
            is_unbounded = threat.budget == math.inf
            failed = ~found & (outcome["no_gradient"] | outcome["rejected"] | is_unbounded)
            self.lost[rows] |= failed | (found & threat.within(distance, standard.limit).cpu())
            self.tried[rows] |= threat.budget >= standard.limit
        self.has_batches = True
        if self.writing_seconds <= WRITING_SECONDS + WRITING_SHARE * self.stage.elapsed:
            self._refresh()

    def _begin(self, description: str) -> None:
        self.doing = description
        self._refresh()

    def _refresh(self) -> None:
        """Write the page, if there is something to show and the audit is a long one."""
        began = self.stage.elapsed
        if self.out is None or not self.has_batches:
            return
        file = self.out / PARTIAL
        if max(began, self.expected) < LONG and not file.exists():
            return
        from advgeom.report.pages import render

        with suppress(OSError):  # On Windows a reader can hold the file, which must not end the audit.
            if (self.out / SUMMARY).exists():  # A script must not take an earlier run's for this one's.
                (self.out / SUMMARY).replace(self.out / EARLIER_SUMMARY)
            write_atomically(file, render(TEMPLATE, **self._values(self.out)))
            if not self.is_announced:
                console.print(f"The results so far are in {file}.", soft_wrap=True)
                self.is_announced = True
        self.writing_seconds += self.stage.elapsed - began

    def _values(self, out: Path) -> dict[str, Any]:
        evaluator, options = self.attacker.evaluator, self.attacker.options
        finished = {name: sizes[~sizes.isnan()] for name, sizes in self.distances.items()}
        robust = self._robust_accuracy()
        return {
            "model": self.model,
            "setup": evaluator.setup,
            "options": options,
            "accuracy": evaluator.accuracy,
            "attacked": len(self.tried),
            "doing": self.doing,
            "elapsed": words.duration(self.stage.elapsed),
            "rows": [
                Row(name, len(sizes), int(sizes.isfinite().sum()), median(sizes))
                for name, sizes in finished.items()
            ],
            "budget_norm": options.standard and NAMES[options.standard.norm],
            "tried": int(self.tried.sum()),
            "lost": int((self.tried & self.lost).sum()),
            "robust": robust and words.estimate(robust),
            "weakest": self._weakest(),
            "has_earlier_files": (out / EARLIER_SUMMARY).exists(),
        }

    def _robust_accuracy(self) -> Interval | None:
        """Estimate it from the inputs that have been tried, with their share of the misclassified ones."""
        if not self.tried.any():
            return None
        evaluator = self.attacker.evaluator
        audited = round(int(self.tried.sum()) / share(evaluator.predicted == evaluator.setup.labels))
        return share_interval(int((self.tried & ~self.lost).sum()), audited)

    def _weakest(self) -> list[tuple[str, str, float]]:
        """List the name, attack and distance of the weakest inputs in the attack that has fooled most."""
        attack = max(
            self.distances, key=lambda name: (int(self.distances[name].isfinite().sum()), name == "l2")
        )
        sizes, evaluator = self.distances[attack], self.attacker.evaluator
        rows = sizes.argsort(stable=True)[: min(WEAKEST, int(sizes.isfinite().sum()))]
        indices = evaluator.setup.sample.indices[evaluator.attacked][rows]
        names = evaluator.setup.data.origins("test", indices)
        return [(name, attack, float(sizes[row])) for name, row in zip(names, rows, strict=True)]


def remove_partial_page(out: PathLike) -> None:
    """Delete the page, and the summary that it set aside, once the audit's own files are written."""
    for name in (PARTIAL, EARLIER_SUMMARY):
        Path(out, name).unlink(missing_ok=True)
