"""The result of a comparison, with its paired statistics."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.attacks import Calibration, Check
from advgeom.attacks.result import Adversarial
from advgeom.core.results import Result
from advgeom.manifold import Trace
from advgeom.report import latex, words
from advgeom.report.intervals import Interval, gain_interval, mean_interval
from advgeom.runtime.folder import csv_text
from advgeom.threat.norms import NORMS
from advgeom.verification import Certificate
from advgeom.workflows.compare import methods, summary, table
from advgeom.workflows.compare.robustness import Robustness
from advgeom.workflows.evaluation.accuracy import Accuracy
from advgeom.workflows.evaluation.rules import Rules
from advgeom.workflows.evaluation.verdict import Verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ERROR_RATE = 0.05  # that some ratio's interval misses, and again that some accuracy's does
NEGLIGIBLE = 1.02  # a ratio of distances; the attacks themselves are no more exact than this
ACCURACIES = {"accuracy": "accuracy", "single_pass_accuracy": "accuracy in a single pass"}
ACCESS = ("labels", "scores", "gradients")  # from the least to the most
FILES = ("table.tex", "table.csv", "methods.tex")  # besides the four that every run writes


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Comparison(Result):
    """Models under the same attacks, by name. The first is the baseline.

    `comparison[i]` is the record of the i-th compared input.

    Attributes
    ----------
    data
        A name for titles.
    rules
        The units of every distance and budget, and what an example may change.
    indices, labels
        The compared rows of the test set, and their classes.
    predicted
        Each model's classes for them.
    attacked
        The mask of those that every model gets right. `attacks` and `traces` have one row for each.
    tested
        Each model's answers on all test inputs that were run: the compared ones, and those for calibration.
    attacks
        Each model's minimal attacks under their norms' names, and its sign steps under "confident". Saved
        audits, and models without gradients, allow only some of these. `measures` lists them.
    unpaired
        Each model's minimal attacks on the inputs that it gets right and another model does not.
    standard
        By model and norm, the attack within the budgets, on all inputs that the model gets right.
    certificates
        By model and norm, the proven radius of each compared input, where there are proofs.
    robustness
        Each model's outcome at every budget, in one order for all models. It is empty without budgets.
    traces
        Of each model's confident examples.
    checks
        Each model's tests for gradient masking, and those on every input of its minimal attacks.
    calibrations
        The temperature of each model that returns scores.
    notes
        Sentences on what was guessed, and on what limits the results.
    seconds
        The time of each stage.
    """

    data: str
    rules: Rules = field(default_factory=Rules)
    indices: Tensor
    labels: Tensor
    predicted: dict[str, Tensor]
    attacked: Tensor
    tested: dict[str, Accuracy] = field(default_factory=dict)
    attacks: dict[str, dict[str, Adversarial]]
    unpaired: dict[str, dict[str, Adversarial]] = field(default_factory=dict)
    standard: dict[str, dict[str, Adversarial]] = field(default_factory=dict)
    certificates: dict[str, dict[str, Certificate]] = field(default_factory=dict)
    robustness: dict[str, list[Robustness]] = field(default_factory=dict)
    traces: dict[str, Trace]
    checks: dict[str, Check]
    calibrations: dict[str, Calibration]
    notes: list[str]
    seconds: dict[str, float]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return one input's row in the test set, its label, and each model's class and distances."""
        models = {
            name: {
                "predicted": int(self.predicted[name][index]),
                **{
                    f"{norm}_distance": float(self.distance(name, norm)[index])
                    for norm in self.compared_norms
                },
            }
            for name in self.models
        }
        return {"index": int(self.indices[index]), "label": int(self.labels[index]), "models": models}

    @property
    def models(self) -> list[str]:
        """The models' names."""
        return list(self.predicted)

    @property
    def measures(self) -> list[str]:
        """The keys of each model's `attacks`."""
        return list(self.attacks[self.models[0]])

    @property
    def compared_norms(self) -> list[str]:
        """The norms in which all models have minimal distances."""
        return [norm for norm in NORMS if norm in self.measures]

    def model_settings(self, name: str) -> dict[str, Any]:
        """Return what is recorded of one model's weights and attacks. A 0.1.0 file has nothing."""
        return self.settings.get("models", {}).get(name, {})

    def access(self, name: str) -> str:
        """Say what the attacks could get from a model: "gradients", "scores" or "labels"."""
        return self.model_settings(name).get("access", "gradients")

    def effort(self, name: str) -> float | None:
        """Return the effort of a saved audit's attacks. Models that were attacked in one run have None."""
        return self.model_settings(name).get("effort")

    def handicap(self, name: str, other: str) -> str | None:
        """Say how the attacks on one model were weaker than those on another, as in "gives only labels"."""
        if ACCESS.index(self.access(name)) < ACCESS.index(self.access(other)):
            return f"gives only {self.access(name)}"
        own, others = self.effort(name), self.effort(other)
        if own and others and own < others:
            return f"was attacked with an effort of {own:g} in place of {others:g}"
        return None

    @property
    def caveats(self) -> list[str]:
        """Sentences on how the models were not attacked alike."""
        unequal = []
        if len(set(map(self.access, self.models))) > 1:
            had = words.listing([f"the {self.access(name)} of “{name}”" for name in self.models])
            unequal.append(
                f"The comparison is unequal: the attacks had {had}. With less access they find looser "
                "distances, so such a model can seem more robust than it is."
            )
        efforts = {name: effort for name in self.models if (effort := self.effort(name))}
        if len(set(efforts.values())) > 1:
            had = words.listing([f"{effort:g} for “{name}”" for name, effort in efforts.items()])
            unequal.append(
                f"The comparison is unequal: the attacks' effort was {had}. With less effort they find "
                "looser distances, so such a model can seem more robust than it is."
            )
        return unequal + self.settings.get("caveats", [])

    def test_answers(self, name: str) -> Accuracy:
        """Return `tested[name]`, or for a 0.1.0 file that model's answers on the compared inputs."""
        return self.tested.get(name) or Accuracy(labels=self.labels, predicted=self.predicted[name])

    def distance(self, name: str, norm: str) -> Tensor:
        """Return a model's minimal distance for each compared input.

        Parameters
        ----------
        name
            The model.
        norm
            "l0", "l1", "l2" or "linf".

        Returns
        -------
        Tensor
            It is 0 where the model is wrong, and infinite where it was not fooled. A file from version 0.1.0
            has NaN for the inputs that only some of the models get right.
        """
        paired = self.attacks[name][norm].distance
        unpaired_rows = (self.predicted[name] == self.labels) & ~self.attacked
        distances = torch.where(unpaired_rows, math.nan, 0).to(paired).masked_scatter(self.attacked, paired)
        unpaired = self.unpaired.get(name)
        return distances.masked_scatter(unpaired_rows, unpaired[norm].distance) if unpaired else distances

    @cached_property
    def differences(self) -> dict[str, dict[str, Interval]]:
        """Each later model against the baseline: its gain in "accuracy", and each attack's distance ratio.

        If either is stochastic, there is also the gain in "single_pass_accuracy". A ratio is the geometric
        mean over the attacked inputs. The intervals of all norms and models hold together with 95%
        probability, and so do those of all accuracies.
        """
        baseline, *others = self.models
        ratio_level = 1 - ERROR_RATE / (len(self.compared_norms) * len(others))
        found = {}
        for name in others:
            found[name] = _gains(
                self.test_answers(baseline), self.test_answers(name), ERROR_RATE / len(others)
            )
            for key, adv in self.attacks[name].items():
                logs = _log_ratios(adv.distance, self.attacks[baseline][key].distance)
                found[name][key] = Interval(*map(math.exp, mean_interval(logs, ratio_level)))
        return found

    @cached_property
    def robust_gains(self) -> dict[str, dict[str, Interval]]:
        """Each later model's gain in robust accuracy over the baseline, by the `title` of each budget.

        The intervals of all budgets and models hold together with 95% probability.
        """
        baseline, *others = self.models
        before = self.robustness.get(baseline, [])
        level = 1 - ERROR_RATE / max(1, len(before) * len(others))
        return {
            name: {
                one.title: gain_interval(one.standing, other.standing, level)
                for one, other in zip(before, self.robustness.get(name, []), strict=True)
            }
            for name in others
        }

    def changes(self, name: str) -> tuple[list[str], list[str]]:
        """Name the norms and budgets in which a model lies measurably above the baseline, and below."""
        above, below = ([words.NORMS[norm] for norm in side] for side in self.norms(name))
        for one in self.robustness.get(name, ()):
            gain = self.robust_gains[name][one.title]
            side = above if gain.low > 0 else below
            if (gain.low > 0 or gain.high < 0) and words.NORMS[one.norm] not in side:
                side.append(f"robust accuracy at {one.title}")
        return above, below

    def norms(self, name: str) -> tuple[list[str], list[str]]:
        """List the norms in which the model `name` lies measurably above the baseline, and below."""
        ratios = {norm: self.differences[name][norm] for norm in self.compared_norms}
        above = [norm for norm, ratio in ratios.items() if ratio.low > 1 and ratio.value > NEGLIGIBLE]
        below = [norm for norm, ratio in ratios.items() if ratio.high < 1 and ratio.value < 1 / NEGLIGIBLE]
        return above, below

    def lost_accuracy(self, name: str) -> dict[str, Interval]:
        """Select from `differences[name]` the gains in accuracy that are measurably below 0."""
        return {
            key: gain for key, gain in self.differences[name].items() if key in ACCURACIES and gain.high < 0
        }

    def verdict(self, name: str) -> str:
        """Judge a model against the baseline.

        Distances are upper bounds, so a model whose check failed can lose, but can neither win nor draw.
        Nor can one that was attacked with less access or effort than the other, or is measurably less
        accurate.

        Parameters
        ----------
        name
            Any model but the baseline.

        Returns
        -------
        str
            "more robust", "less robust", "less accurate", "trade-off", "mixed", "no measurable difference",
            "unreliable" or "unequal".
        """
        above, below = self.changes(name)
        checked = [Verdict.of(self.checks[one]).trusted for one in (self.models[0], name)]
        baseline_trusted = checked[0] and not self.handicap(self.models[0], name)
        trusted = checked[1] and not self.handicap(name, self.models[0])
        less_accurate = bool(self.lost_accuracy(name))
        if above and not below and trusted:
            return "trade-off" if less_accurate else "more robust"
        if below and not above and baseline_trusted:
            more_accurate = self.differences[name]["accuracy"].low > 0 and not less_accurate
            return "trade-off" if more_accurate else "less robust"
        if not (trusted and baseline_trusted):
            return "unequal" if all(checked) else "unreliable"
        if above:
            return "mixed"
        return "less accurate" if less_accurate else "no measurable difference"

    def shortfalls(self) -> list[str]:
        """List the reasons why this comparison should fail a build.

        Returns
        -------
        list of str
            A sentence for each failed test of a check, each measurable loss of accuracy or robustness, and
            each model with too few attacked inputs, or too little access or effort, to show a loss.
        """
        baseline = self.models[0]
        reasons = []
        for name in self.models:
            reasons += Verdict.of(self.checks[name]).shortfalls(f"The check of {name}")
        for name, row in self.differences.items():
            for key, gain in self.lost_accuracy(name).items():
                points = -100 * gain.value
                reasons.append(
                    f"The {ACCURACIES[key]} of {name} is {points:.1f} points below that of {baseline}."
                )
            _, below = self.norms(name)
            if below:
                reasons.append(f"{name} is easier to fool than {baseline} in {', '.join(below)}.")
            elif math.isinf(row[self.compared_norms[0]].high):
                reasons.append(f"Too few inputs were attacked to judge {name}. Raise --samples.")
            reasons += [
                f"The robust accuracy of {name} at {title} is {-100 * gain.value:.1f} points below "
                f"that of {baseline}."
                for title, gain in self.robust_gains[name].items()
                if gain.high < 0
            ]
            if handicap := self.handicap(name, baseline):
                reasons.append(f"{name} {handicap}, so a loss against {baseline} may not show.")
        return reasons

    def table(self) -> list[dict[str, Any]]:
        """Return the records of table.csv: each model's accuracies and their intervals at each budget."""
        return table.records(self)

    def latex(self) -> str:
        """Return table.tex, which needs only the LaTeX package booktabs."""
        return table.latex(self)

    def methods(self) -> str:
        """Return a paragraph for a paper's methods, in plain text, with every setting behind the table."""
        return methods.paragraph(self)

    def files(self) -> dict[str, str]:
        """Return the table in LaTeX and as CSV, and the methods paragraph in LaTeX."""
        contents = self.latex(), csv_text(self.table()), latex.escape(self.methods()) + "\n"
        return dict(zip(FILES, contents, strict=True))

    def plot(self, **options: Any) -> "Figure":
        """Draw the paired ratios, and accuracy against budget in each norm."""
        from advgeom.workflows.compare.page import plot

        return plot(self, **options)

    def page(self) -> str:
        """Write the report as one self-contained HTML page."""
        from advgeom.workflows.compare.page import page

        return page(self)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        """Return one record per model and attacked input."""
        return summary.columns(self)

    def summary(self) -> dict[str, Any]:
        """Return the content of summary.json."""
        return summary.summary(self)

    def __repr__(self) -> str:
        verdicts = {name: self.verdict(name) for name in self.differences}
        return f"Comparison(baseline={self.models[0]!r}, verdicts={verdicts})"

    def _repr_html_(self) -> str:
        from advgeom.report.findings import as_html
        from advgeom.workflows.compare.findings import findings

        return as_html(self, list(findings(self).values()))


def _gains(before: Accuracy, after: Accuracy, error_rate: float) -> dict[str, Interval]:
    """Compare accuracies in pairs. A vote can hide a stochastic model's errors, so one pass counts too."""
    if before.passes is None and after.passes is None:
        return {"accuracy": gain_interval(before.correct, after.correct, 1 - error_rate)}
    level = 1 - error_rate / len(ACCURACIES)
    return {
        "accuracy": gain_interval(before.correct, after.correct, level),
        "single_pass_accuracy": gain_interval(before.correct_in_one_pass, after.correct_in_one_pass, level),
    }


def _log_ratios(distances: Tensor, baseline: Tensor) -> Tensor:
    """Return the logarithm of each input's ratio.

    A failure counts as the largest distance that was found in either model, which understates the gap. An
    input that met the goal as it was counts as the smallest.
    """
    both = torch.stack([distances, baseline]).cpu().double()
    found = both[both.isfinite() & (both > 0)]
    if not len(found):
        return torch.zeros_like(both[0])
    logs = both.clamp(found.min(), found.max()).log()
    return logs[0] - logs[1]
