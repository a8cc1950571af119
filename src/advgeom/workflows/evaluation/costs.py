"""How long the stages of a run take. Both the printed estimate and `audit(time=...)` rest on this.

A stage's time is a sum of terms, each a count times a typical price. The prices follow from the timed speed
of the model, and are good to a factor of about two. Timed rehearsals can correct each of them.
"""

import math
import timeit
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from advgeom.attacks.minimal import faint
from advgeom.attacks.run import chunk_rows
from advgeom.core.progress import console
from advgeom.models.classifier import OpenClassifier
from advgeom.models.layers import list_layers
from advgeom.report.words import duration
from advgeom.runtime import stages
from advgeom.runtime.runner import Runner
from advgeom.workflows.evaluation.evaluator import Evaluator
from advgeom.workflows.evaluation.plan import (
    ENTANGLED,
    ENTANGLED_IF_LARGE,
    TRACE_CONTROLS,
    TRACE_CONTROLS_IF_LARGE,
    Plan,
)
from advgeom.workflows.evaluation.proofs import LARGEST_ROW_BYTES
from advgeom.workflows.evaluation.tracing import ENDS, Tracing

WORTH_TELLING = 120  # seconds from which a run prints an estimate
TIMED_ROWS = 256  # the most in the batch that is timed for it

# Typical steps for one input. A step is a pass with a gradient, and a pass without one counts half.
OPENING_STEPS = 75  # of a minimal attack, up to this effort:
OPENING_EFFORT = 0.3
FIRST_CYCLE_STEPS = 40  # for each unit of effort from there to 1, which only some inputs need
LATER_CYCLE_STEPS = 250  # for each unit beyond
FAINT_STEPS = 55  # in place of the opening and the first cycle, for the large inputs of a plain network
CONFIDENT_STEPS = 20
DECISION_STEPS = 500
STANDARD_STEPS = 250
CHECK_STEPS = 100
GRADIENT_FREE_STEPS = 5  # Sound gradients need none, and masked ones thousands, which a rehearsal shows.
BOUNDARY_STEPS = 25
RUBBISH_STEPS = 15
SPATIAL_STEPS = 1150
CORRUPTION_STEPS = 15
REFERENCE_PASSES = 1.5  # of the trace over each reference
CONTROLS = 6  # that it follows, over all sets, for each input that gets any
# A batch takes this share of an input's steps, since one step can try several points. It goes on until its
# hardest input is done, which adds the second share for each factor of e in its size.
BATCH_SHARE = 0.7
STRAGGLER_SHARE = 0.15
# Typical seconds of the work around the model, on one core of a server.
START_SECONDS = 0.05  # for a small fit, whatever the number of inputs
STEP_SECONDS = 1e-3  # for a step of a batch, whatever its size
VALUE_SECONDS = 2e-8  # for a step of one input value
SEARCH_SECONDS = 6e-12  # for one activation value of an example and a reference
HULL_SECONDS = 1e-9  # for one activation value of an example and a neighbour
SOLVE_SECONDS = 1e-4  # for an example at one layer
LAYER_SECONDS = 3e-3  # for a layer's groups of examples with the same classes, ...
MOST_GROUPS = 100  # ... whose number grows ever more slowly up to about this many examples
NOISE_SECONDS = 0.3  # for looking through the data, from which rubbish starts
PROOF_SECONDS = 0.002  # for an input ...
LEAST_PROOF_SECONDS = 0.3  # ... and for however few
REPORT_SECONDS = 1.5  # for the files ...
REPORTED_SECONDS = 1e-3  # ... and for each input in them

# How far the logarithm of a price is typically off: by a part that a stage's terms share, and by their own.
STAGE_SPREAD = 3
TERM_SPREAD = 0.7
TIMING_ERROR = 0.05  # the share by which a stage's time varies from run to run ...
INPUT_SPREAD = 0.3  # ... and from input to input

Terms = dict[str, dict[str, float]]  # seconds by the stage's description and the term's name


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The counts that decide how long one model's stages take.

    Attributes
    ----------
    tested, audited, attacked
        The inputs that are classified, those of them that are sampled, and those that are attacked.
    effort, large
        As in `Plan.of`.
    attacks, budgets
        The number of searches for the nearest example, and of attacks within a budget.
    rubbish, boundaries
        The examples that are grown from noise, and the attacks at whose examples the boundary is measured.
    spatial, corruptions, proofs
        Whether those stages run.
    traced, references, k
        The number of attacks whose examples are traced, and the references and neighbours for that.
    widths
        The number of values at each traced layer.
    """

    tested: int
    audited: int
    attacked: float
    effort: float
    large: bool
    attacks: int
    budgets: int
    rubbish: int = 0
    boundaries: int = 0
    spatial: bool = False
    corruptions: bool = False
    proofs: bool
    traced: int
    references: int
    k: int
    widths: Sequence[int]

    @staticmethod
    def of(
        evaluator: Evaluator, tracing: Tracing | None, attacks: int, budgets: int, certify: float | None
    ) -> "Workload":
        """Count the stages that every evaluation has. It traces the examples of one attack."""
        classifier, setup = evaluator.classifier, evaluator.setup
        widths = [classifier.sample[0].numel(), classifier.classes]
        if tracing is not None and tracing.layers != ENDS:
            layers = list_layers(classifier.model, classifier.sample[:1], tracing.layers)
            widths = [math.prod(layer.shape) for layer in layers]
        is_small = classifier.row_bytes <= LARGEST_ROW_BYTES
        return Workload(
            tested=len(evaluator.accuracy),
            audited=len(setup.labels),
            attacked=int(evaluator.attacked.sum()),
            effort=setup.options.effort,
            large=setup.large,
            attacks=attacks,
            budgets=budgets,
            proofs=evaluator.has_gradients and (is_small if certify is None else certify > 0),
            traced=1,
            references=len(tracing.x) if tracing else 0,
            k=tracing.k if tracing else 0,
            widths=widths,
        )


class Timing(NamedTuple):
    """A run's workload and the seconds of its stages. Each of those may be off by `noise` seconds."""

    work: Workload
    seconds: Mapping[str, float]
    noise: float


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The prices of one model's stages on this machine.

    Attributes
    ----------
    row, call
        The seconds that a pass without a gradient takes for each input, and for a batch of any size.
    values, chunk, has_gradients
        The size of an input, the most that are attacked together, and whether attacks follow gradients.
    workers
        The processes that share the work.
    corrections
        The factor for each term's typical price, where rehearsals have given one.
    """

    row: float
    call: float
    values: int
    chunk: int
    has_gradients: bool
    workers: int
    corrections: Terms = field(default_factory=dict)

    @staticmethod
    def measure(classifier: OpenClassifier) -> "Costs":
        """Time a few passes of a model."""
        rows, team = min(classifier.batch_size, TIMED_ROWS), Runner.current().team
        alone, together = _pass_seconds(classifier, 1), _pass_seconds(classifier, rows)
        return Costs(
            row=classifier.draws * together / rows,
            call=classifier.draws * max(0, alone - together / rows),
            values=classifier.sample[0].numel(),
            chunk=chunk_rows(classifier),
            has_gradients=classifier.access == "gradients",
            workers=team.size if team else 1,
        )

    def seconds(self, work: Workload) -> dict[str, float]:
        """Estimate the seconds of each stage."""
        return {
            stage: sum(
                seconds * self.corrections.get(stage, {}).get(name, 1) for name, seconds in terms.items()
            )
            for stage, terms in self._terms(work).items()
        }

    def total(self, work: Workload) -> float:
        """Estimate the seconds of all stages."""
        return sum(self.seconds(work).values())

    def corrected(self, timings: Sequence[Timing]) -> "Costs":
        """Fit the prices to runs of a single process. What those leave open stays near its usual price."""
        typical = [replace(self, workers=1)._terms(timing.work) for timing in timings]
        corrections = {}
        for stage in typical[0].keys() & timings[0].seconds.keys():
            names = list(typical[0][stage])
            terms = np.array([[one[stage][name] for name in names] for one in typical])
            seconds = np.array([timing.seconds[stage] for timing in timings])
            shares = np.array([TIMING_ERROR + INPUT_SPREAD / math.sqrt(one.work.attacked) for one in timings])
            noises = np.array([timing.noise for timing in timings])
            factors = _likeliest_factors(terms, seconds, shares, noises)
            corrections[stage] = dict(zip(names, factors, strict=True))
        return replace(self, corrections=corrections)

    def _terms(self, work: Workload) -> Terms:
        """List every stage's terms at their typical prices."""
        plan = Plan.of(work.large, math.ceil(work.attacked), work.effort)
        checked, curved = min(plan.checked, work.attacked), min(plan.boundaries, work.attacked)
        return {
            "Classifying": {"passes": work.tested * self.row / self.workers},
            "Calibrating": {"fit": START_SECONDS},
            "Rotating and shifting": self._steps(work.spatial * SPATIAL_STEPS, work.audited),
            "Corrupting": self._steps(work.corruptions * CORRUPTION_STEPS, work.audited),
            "Attacking": self._attacking(work),
            "Checking": self._steps(CHECK_STEPS, checked),
            "Attacking without gradients": self._steps(GRADIENT_FREE_STEPS, work.attacked),
            "Measuring accuracy in single passes": {"passes": work.budgets * work.audited * self.row},
            "Growing rubbish": self._steps(RUBBISH_STEPS, work.rubbish)
            | {"noise": NOISE_SECONDS * (work.rubbish > 0)},
            "Measuring the boundary": self._steps(work.boundaries * BOUNDARY_STEPS, curved),
            "Tracing": self._tracing(work),
            "Measuring entanglement": self._entangling(work),
            "Certifying": {
                "proofs": work.proofs * PROOF_SECONDS * work.audited,
                "least": work.proofs * LEAST_PROOF_SECONDS,
            },
            "Writing the report": {"page": REPORT_SECONDS, "inputs": REPORTED_SECONDS * work.audited},
        }

    def _steps(self, steps: float, rows: float, jobs: int = 1, name: str = "") -> dict[str, float]:
        """Price some jobs, each of so many steps on so many inputs. Workers share their chunks."""
        chunks = math.ceil(rows / self.chunk)
        each = steps * jobs / max(1, min(self.workers, jobs * chunks))
        batches = each * chunks * (2 * self.call + STEP_SECONDS)
        return {
            f"{name} batches": BATCH_SHARE * batches,
            f"{name} stragglers": STRAGGLER_SHARE * math.log(max(1, rows / max(1, chunks))) * batches,
            f"{name} inputs": each * rows * (2 * self.row + VALUE_SECONDS * self.values),
        }

    def _attacking(self, work: Workload) -> dict[str, float]:
        effort = work.effort
        steps = {"queries": DECISION_STEPS * effort}
        if self.has_gradients:
            steps = {
                "opening": OPENING_STEPS * (1 + min(1, effort / OPENING_EFFORT)) / 2,
                "first cycle": FIRST_CYCLE_STEPS * max(0, min(1, effort) - OPENING_EFFORT),
                "later cycles": LATER_CYCLE_STEPS * max(0, effort - 1),
            }
            if effort <= 1 and self.values > faint.LARGE:
                steps |= {"opening": FAINT_STEPS, "first cycle": 0}
        is_traced = self.has_gradients and work.references > 0  # The trace has an attack of its own.
        terms = self._steps(is_traced * CONFIDENT_STEPS, work.attacked, name="confident")
        terms |= self._steps(STANDARD_STEPS * effort, work.attacked, work.budgets, "budget")
        for name, count in steps.items():
            terms |= self._steps(count, work.attacked, work.attacks, name)
        return terms

    def _tracing(self, work: Workload) -> dict[str, float]:
        examples = work.traced * work.attacked + work.rubbish if work.references else 0
        controlled = min(work.attacked, TRACE_CONTROLS_IF_LARGE if work.large else TRACE_CONTROLS)
        controls = CONTROLS * controlled if work.references else 0
        values, cores = sum(work.widths), self.workers * torch.get_num_threads()
        per_example = (HULL_SECONDS * work.k * values + SOLVE_SECONDS * len(work.widths)) / cores
        per_example += self.row
        return {
            "layers": LAYER_SECONDS * len(work.widths) * math.sqrt(min(examples, MOST_GROUPS)),
            "references": REFERENCE_PASSES * work.references * self.row / self.workers,
            "search": SEARCH_SECONDS * (examples + controls) * work.references * values / cores,
            "examples": examples * per_example,
            "controls": controls * per_example,
        }

    def _entangling(self, work: Workload) -> dict[str, float]:
        most, references = ENTANGLED_IF_LARGE if work.large else ENTANGLED
        points = work.traced * min(work.attacked, most) + min(work.references, references)
        points *= work.references > 0
        pairs = SEARCH_SECONDS * points**2 * sum(work.widths)
        return {"fit": START_SECONDS, "passes": points * self.row, "pairs": pairs}


def announce_duration(runs: Sequence[tuple[OpenClassifier, Workload]]) -> float:
    """Estimate the seconds of some models' stages. If that is long, say so on standard error."""
    estimates = [Costs.measure(classifier).seconds(work) for classifier, work in runs]
    total = sum(sum(estimate.values()) for estimate in estimates)
    if total > WORTH_TELLING:
        attacking, tracing = (sum(one[stage] for one in estimates) for stage in ("Attacking", "Tracing"))
        console.print(
            f"On {runs[0][0].device}, expect roughly {duration(total)} in all: {duration(attacking)} for the "
            f"attacks, {duration(tracing)} for the trace and {duration(total - attacking - tracing)} for the "
            "other stages. To shorten the run, lower --samples or --references, or give an audit a --time.",
            soft_wrap=True,
        )
    return total


def _pass_seconds(classifier: OpenClassifier, rows: int) -> float:
    batch = classifier.sample[:1].expand(rows, *classifier.sample.shape[1:])
    timer = timeit.Timer(lambda: float(classifier.logits(batch).sum()), timer=stages.clock)
    seconds = timer.timeit(1)
    return seconds if seconds > 1 else min(timer.repeat(2, 1))  # A short first pass is mostly setting up.


def _likeliest_factors(
    terms: np.ndarray, seconds: np.ndarray, shares: np.ndarray, noises: np.ndarray
) -> list[float]:
    """Find a factor for each column of `terms`, so that each row sums to its `seconds`.

    A row may be off by its share of those, and by its noise. There are more terms than rows, so this is the
    mode of a posterior in which the factors are log-normal.
    """
    from scipy.optimize import least_squares  # slow to import, and only a timed audit needs it

    floors = noises / shares  # Below these, the noise is the larger error.

    def misfit(logs: np.ndarray) -> np.ndarray:
        shared, own = logs[:1], logs[1:]
        missed = np.log((terms @ np.exp(shared + own) + floors) / (seconds + floors)) / shares
        return np.concatenate([missed, shared / STAGE_SPREAD, own / TERM_SPREAD])

    start = np.zeros(1 + terms.shape[1])
    start[0] = np.log((seconds.sum() + noises.min()) / (terms.sum() + noises.min()))
    logs = least_squares(misfit, start).x
    return np.exp(logs[0] + logs[1:]).tolist()
