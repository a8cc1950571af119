"""The result of a reproduction, and the one statistical test behind its verdicts."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from advgeom.core.results import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Table = list[dict[str, Any]]


class Case(NamedTuple):
    """One test of a claim."""

    name: str
    holds: bool
    evidence: str


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Reproduction(Result):
    """A paper's claims, each with its tests; its tables; and the measurements that they rest on."""

    paper: str
    size: str
    claims: dict[str, str]  # a short name, and the sentence
    cases: dict[str, Table]  # by the claim's name: rows with the fields of `Case`
    tables: dict[str, Table]
    measurements: dict[str, Any]
    seconds: dict[str, float]  # of processor time in each stage, without training

    def verdict(self, claim: str) -> str:
        """Of: "holds" in every case, "holds in part", and "does not hold" in any."""
        held = [case["holds"] for case in self.cases[claim]]
        return "holds" if all(held) else "holds in part" if any(held) else "does not hold"

    def plot(self, **options: Any) -> "Figure":
        """Draw the main figure of this result."""
        from advgeom.papers.page import plot

        return plot(self, **options)

    def page(self) -> str:
        """Write the report as one self-contained HTML page."""
        from advgeom.papers.page import page

        return page(self)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """One record per claim and case."""
        rows = [{"claim": claim, **case} for claim, cases in self.cases.items() for case in cases]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        return {
            "format": 1,
            "paper": self.paper,
            "size": self.size,
            "claims": {
                name: {"claim": claim, "verdict": self.verdict(name), "cases": self.cases[name]}
                for name, claim in self.claims.items()
            },
            "tables": self.tables,
            "settings": self.settings,
            "seconds": self.seconds,
            "versions": self.versions,
        }

    def __repr__(self) -> str:
        verdicts = {name: self.verdict(name) for name in self.claims}
        return f"Reproduction({self.paper!r}, {self.size!r}, verdicts={verdicts})"

    def _repr_html_(self) -> str:
        from advgeom.papers.page import verdicts  # imports matplotlib
        from advgeom.report import findings

        return findings.as_html(self, verdicts(self))


def mean(values: Tensor) -> float:
    """Of the finite values."""
    return float(values[values.isfinite()].double().mean())


def exceeds(values: Tensor, other: Tensor | float) -> bool:
    """Whether the mean of the finite `values` is above a number, or another mean, by 1.96 standard errors."""

    def uncertainty(sample: Tensor) -> float:
        sample = sample[sample.isfinite()].double()
        return float(sample.var()) / len(sample) if len(sample) > 1 else math.inf

    other = other if isinstance(other, Tensor) else torch.full((2,), other)
    return mean(values) - mean(other) > 1.96 * math.sqrt(uncertainty(values) + uncertainty(other))
