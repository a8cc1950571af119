"""The result of a reproduction, and the one statistical test behind its verdicts."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from scipy import stats
from torch import Tensor

from advgeom.core.results import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Table = list[dict[str, Any]]
# A difference counts from this many standard errors, the two-sided 95% level of a large sample.
STANDARD_ERRORS = 1.96
# The training seeds that must agree on a case before it counts as settled.
SETTLING_SEEDS = 3


class Case(NamedTuple):
    """One test of a claim, with a sentence that gives the numbers behind its outcome."""

    name: str
    holds: bool
    evidence: str


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Reproduction(Result):
    """The verdicts on a paper's claims, its tables, and the measurements that they rest on.

    Attributes
    ----------
    paper, size
        The arguments of `reproduce`.
    claims
        Each claim's sentence, by a short name.
    cases
        Each claim's tests, as records with the case's "name", the training "seed", whether it "holds", and
        the "evidence". Files from version 0.1.0 have no "seed".
    tables
        The report's tables, as lists of records.
    measurements
        The attacks, traces and other results of each part, in a list with one entry for each training seed.
        Files from version 0.1.0 have them by experiment instead.
    seconds
        The processor time of each stage, without training. A resumed run counts only its own time.
    """

    paper: str
    size: str
    claims: dict[str, str]
    cases: dict[str, Table]
    tables: dict[str, Table]
    measurements: dict[str, Any]
    seconds: dict[str, float]

    def verdict(self, claim: str) -> str:
        """Sum up the tests of one claim.

        Parameters
        ----------
        claim
            A key of `claims`.

        Returns
        -------
        str
            "holds" if every case holds with every seed, "holds in part" if some test does, and otherwise
            "does not hold". Whether other training seeds would agree is for `settled` to say.
        """
        held = [case["holds"] for case in self.cases[claim]]
        if all(held):
            return "holds"
        return "holds in part" if any(held) else "does not hold"

    def outcomes(self, claim: str) -> dict[str, list[bool]]:
        """Return, for each case of a claim, whether it held with each training seed."""
        found: dict[str, list[bool]] = {}
        for case in self.cases[claim]:
            found.setdefault(case["name"], []).append(case["holds"])
        return found

    def settled(self, claim: str) -> bool:
        """Tell whether each case of a claim came out the same way with three or more training seeds."""
        return all(map(is_settled, self.outcomes(claim).values()))

    def conclusion(self, claim: str) -> str:
        """Return the `verdict` on a claim as the report states it, with the reason if it is not settled."""
        if self.settled(claim):
            return f"{self.verdict(claim)} (settled)"
        varies = any(len(set(held)) > 1 for held in self.outcomes(claim).values())
        reason = "it depends on the training seed" if varies else "too few training seeds"
        return f"{self.verdict(claim)} (not settled: {reason})"

    def plot(self, **options: Any) -> "Figure":
        """Draw the main figure of this result."""
        from advgeom.papers.page import plot

        return plot(self, **options)

    def page(self) -> str:
        """Write the report as one self-contained HTML page."""
        from advgeom.papers.page import page

        return page(self)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return one record per claim, case and training seed."""
        rows = [{"claim": claim, **case} for claim, cases in self.cases.items() for case in cases]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def summary(self) -> dict[str, Any]:
        """Return the content of summary.json."""
        return {
            "format": 1,
            "paper": self.paper,
            "size": self.size,
            "claims": {
                name: {
                    "claim": claim,
                    "verdict": self.verdict(name),
                    "settled": self.settled(name),
                    "cases": self.cases[name],
                }
                for name, claim in self.claims.items()
            },
            "tables": self.tables,
            "settings": self.settings,
            "seconds": self.seconds,
            "versions": self.versions,
        }

    def __repr__(self) -> str:
        verdicts = {name: self.conclusion(name) for name in self.claims}
        return f"Reproduction({self.paper!r}, {self.size!r}, verdicts={verdicts})"

    def _repr_html_(self) -> str:
        from advgeom.papers.page import verdicts  # imports matplotlib
        from advgeom.report import findings

        return findings.as_html(self, verdicts(self))


def is_settled(held: list[bool]) -> bool:
    """Tell whether one case has been tested with enough training seeds, and all of them agree."""
    return len(held) >= SETTLING_SEEDS and len(set(held)) == 1


def mean(values: Tensor) -> float:
    """Return the mean of the finite values."""
    return float(values[values.isfinite()].double().mean())


def exceeds(values: Tensor, other: Tensor | float) -> bool:
    """Tell whether the mean of `values` is measurably above a number, or above another sample's mean.

    The statistic is Welch's t, over the finite values. A sample of fewer than two shows nothing.
    """
    other_moments = _moments(other) if isinstance(other, Tensor) else (other, 0.0, 2)
    test = stats.ttest_ind_from_stats(*_moments(values), *other_moments, equal_var=False)
    return bool(test.statistic > STANDARD_ERRORS)


def _moments(sample: Tensor) -> tuple[float, float, int]:
    """Return the mean, the standard deviation and the number of the finite values."""
    finite = sample[sample.isfinite()].double()
    if len(finite) < 2:
        return math.nan, math.nan, 2
    return float(finite.mean()), float(finite.std()), len(finite)
