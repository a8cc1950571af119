"""The result of a comparison, with its paired statistics."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from advgeom.attacks import Calibration, Check
from advgeom.attacks.result import Adversarial, median
from advgeom.core.results import Result
from advgeom.manifold import Trace
from advgeom.threat.norms import NORMS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESAMPLES = 4000
NEGLIGIBLE = 1.02  # the attacks themselves are no more exact than this


class Interval(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Comparison(Result):
    """Models under the same attacks, by name. The first is the baseline.

    Attacks and traces have one row per `attacked` input.
    """

    data: str
    indices: Tensor  # (n,) the compared rows of the test set
    labels: Tensor
    predicted: dict[str, Tensor]
    attacked: Tensor  # (n,) bool: every model is right
    attacks: dict[str, dict[str, Adversarial]]  # for each model: the four norms, and "confident"
    traces: dict[str, Trace]  # of the confident examples
    checks: dict[str, Check]
    calibrations: dict[str, Calibration]
    notes: list[str]
    seconds: dict[str, float]

    @property
    def models(self) -> list[str]:
        return list(self.predicted)

    @cached_property
    def differences(self) -> dict[str, dict[str, Interval]]:
        """Each later model against the baseline: the gain in accuracy, and each attack's distance ratio.

        A ratio is the geometric mean over inputs. A failure counts as the largest distance found in
        either model, which understates the gap. Intervals come from resampling the inputs, and are
        widened so that those of all norms and models hold together with 95% probability.
        """
        first, *others = self.models
        level, table = 1 - 0.05 / (len(NORMS) * len(others)), {}
        for name in others:
            gain = (self.predicted[name] == self.labels).double() - (
                self.predicted[first] == self.labels
            ).double()
            table[name] = {"accuracy": _bootstrap(gain, level)}
            for key, adv in self.attacks[name].items():
                logs = _log_ratios(adv.distance, self.attacks[first][key].distance)
                table[name][key] = Interval(*map(math.exp, _bootstrap(logs, level)))
        return table

    def norms(self, name: str) -> tuple[list[str], list[str]]:
        """The norms in which a model's minimal distances are measurably above the baseline's, and below."""
        ratios = {norm: self.differences[name][norm] for norm in NORMS}
        return (
            [norm for norm, r in ratios.items() if r.low > 1 and r.value > NEGLIGIBLE],
            [norm for norm, r in ratios.items() if r.high < 1 and r.value < 1 / NEGLIGIBLE],
        )

    def verdict(self, name: str) -> str:
        """Of: "more robust", "less robust", "trade-off", "mixed", "no measurable difference", "unreliable".

        Distances are upper bounds, so a model whose check failed can lose, but it can neither win nor draw.
        """
        above, below = self.norms(name)
        theirs, ours = (self.checks[model].reliable for model in (self.models[0], name))
        gain = self.differences[name]["accuracy"]
        if above and not below and ours:
            return "trade-off" if gain.high < 0 else "more robust"
        if below and not above and theirs:
            return "trade-off" if gain.low > 0 else "less robust"
        if not (ours and theirs):
            return "unreliable"
        return "mixed" if above else "no measurable difference"

    def shortfalls(self) -> list[str]:
        """Why this comparison should fail a build: it shows a loss of robustness, or could not show one."""
        reasons = [
            f"The check of {name} is unreliable." for name in self.models if not self.checks[name].reliable
        ]
        for name, row in self.differences.items():
            if below := self.norms(name)[1]:
                reasons.append(f"{name} is easier to fool than {self.models[0]} in {', '.join(below)}.")
            elif math.isinf(row["l2"].high):
                reasons.append(f"Too few inputs were attacked to judge {name}. Raise --samples.")
        return reasons

    def plot(self, **options: Any) -> "Figure":
        """Draw the main figure of this result."""
        from advgeom.workflows.compare.page import plot

        return plot(self, **options)

    def page(self) -> str:
        """Write the report as one self-contained HTML page."""
        from advgeom.workflows.compare.page import page

        return page(self)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """One record per model and attacked input."""
        rows, names = self.indices[self.attacked], self.models
        distances = {
            f"{key}_distance": torch.cat([self.attacks[name][key].distance.cpu() for name in names])
            for key in self.attacks[names[0]]
        }
        return {
            "model": [name for name in names for _ in rows],
            "index": rows.repeat(len(names)),
            "label": self.labels[self.attacked].repeat(len(names)),
            **distances,
        }

    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        return {
            "format": 1,
            "data": self.data,
            "samples": len(self.indices),
            "attacked": int(self.attacked.sum()),
            "baseline": self.models[0],
            "verdicts": {name: self.verdict(name) for name in self.differences},
            "differences": {
                name: {key: interval._asdict() for key, interval in row.items()}
                for name, row in self.differences.items()
            },
            "models": {name: self._digest(name) for name in self.models},
            "notes": self.notes,
            "settings": self.settings,
            "seconds": self.seconds,
            "versions": self.versions,
        }

    def _digest(self, name: str) -> dict[str, Any]:
        sure = self.attacks[name]["confident"]
        squared = sure.distance[sure.success].double().square() / sure.inputs[0].numel()
        return {
            "accuracy": float((self.predicted[name] == self.labels).double().mean()),
            **self.checks[name].summary(),
            "calibration": self.calibrations[name].summary(),
            "attacks": {
                key: {
                    "success_rate": float(adv.success.double().mean()),
                    "median_distance": median(adv.distance),
                }
                for key, adv in self.attacks[name].items()
            },
            "mean_squared_distance": float(squared.mean()),
            "trace": self.traces[name].summary() if name in self.traces else None,
        }

    def __repr__(self) -> str:
        verdicts = {name: self.verdict(name) for name in self.differences}
        return f"Comparison(baseline={self.models[0]!r}, verdicts={verdicts})"

    def _repr_html_(self) -> str:
        from advgeom.report import findings
        from advgeom.workflows.compare import page as compare_page

        return findings.as_html(self, compare_page.verdicts(self))


def _log_ratios(ours: Tensor, theirs: Tensor) -> Tensor:
    both = torch.stack([ours.cpu(), theirs.cpu()]).double()
    logs = both.clamp(1e-30, float(both.nan_to_num(posinf=0).max()) or 1).log()
    return logs[0] - logs[1]


def _bootstrap(values: Tensor, level: float) -> Interval:
    """The mean with its percentile interval. Under ten values that is too narrow, so there is none."""
    if len(values) < 10:
        return Interval(float(values.mean()), -math.inf, math.inf)
    generator, values = torch.Generator().manual_seed(0), values.cpu()
    draws = (
        torch.randint(len(values), (100, len(values)), generator=generator) for _ in range(RESAMPLES // 100)
    )
    means = torch.cat([values[rows].mean(1) for rows in draws])
    return Interval(float(values.mean()), *(float(means.quantile((1 + s * level) / 2)) for s in (-1, 1)))
