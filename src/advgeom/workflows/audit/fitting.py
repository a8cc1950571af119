"""Choosing the sizes that fit a time, by rehearsing the whole audit on a few inputs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from numba.core import event

from advgeom.core.errors import AdvgeomError
from advgeom.models.classifier import OpenClassifier
from advgeom.report.words import duration
from advgeom.runtime import stages
from advgeom.runtime.runner import Runner
from advgeom.runtime.stages import Stages
from advgeom.workflows.audit.choices import Choices
from advgeom.workflows.audit.options import AuditModels, AuditOptions
from advgeom.workflows.audit.stages import count_work, prepare, run_stages
from advgeom.workflows.audit.time_plan import Given, Sizes
from advgeom.workflows.evaluation.costs import Costs, Timing
from advgeom.workflows.evaluation.options import RunOptions
from advgeom.workflows.evaluation.plan import is_large
from advgeom.workflows.evaluation.setup import Sample, Setup, Subjects

OVERRUN = 0.15  # of the time, which the fewest samples may take on top before their effort is cut
LEAST_LEFT = 0.4  # of the time, which the audit gets even if loading and compiling have taken longer
PROBED = 100  # inputs that show how many the model gets right. They calibrate the rehearsals too.
PROBED_IF_LARGE = 16
REHEARSED = 0, 0.02, 0.12  # shares of the planned samples. The first is one input, to warm everything up.
LEAST_GROWTH = 3  # of the samples from one rehearsal to the next, or it would show nothing new
SHRINKING = 0.8  # the factor on the samples of a rehearsal that would take too long
USUAL_SHARE = 0.15  # of the time, which is the most that a rehearsal may take ...
NEEDED_SHARE = 0.35  # ... unless it is the first, or the last and ...
FURTHEST_REACH = 20  # ... the plan has over this many times the samples of the one before
LONGEST_REHEARSAL = 120  # seconds for any but the first, since no result is shown meanwhile
FIRST_NOISE = 0.5  # seconds that a stage may spend on imports and caches when it first runs ...
LATER_NOISE = 0.02  # ... and by which it may vary later


class Fitter:
    """Finds the sizes of one audit.

    Parameters
    ----------
    models, subjects, classifier
        The audit's models, the same with their data, and the audited one opened for the rehearsals alone.
    run_options, options, given
        The audit's options, and those of its sizes that the user has settled.
    """

    def __init__(
        self,
        models: AuditModels,
        subjects: Subjects,
        classifier: OpenClassifier,
        run_options: RunOptions,
        options: AuditOptions,
        given: Given,
    ) -> None:
        self.models = models
        self.subjects = subjects
        self.classifier = classifier
        self.run_options = run_options
        self.options = options
        self.given = given
        self.probed = PROBED_IF_LARGE if is_large(classifier) else PROBED
        self.typical = Costs.measure(classifier)
        self.timings: list[Timing] = []

        data = subjects.data
        references = len(data.y_train) if given.references is None else given.references
        probe = self._setup(Sizes(self.probed, run_options.effort, references, 0))
        with Runner().as_current():
            attacker, geometry, _ = prepare(probe, options, Stages())
        in_order = Sample.order(len(data.y_test), run_options.seed)[: self.probed]
        self.choices = Choices(
            given=given if attacker.tracing else given._replace(references=references),
            k=run_options.k,
            is_gated=bool(options.fail_under),
            probe=count_work(attacker, geometry),
            attackable=torch.isin(in_order, probe.sample.indices[attacker.evaluator.attacked]),
            test_size=len(data.y_test),
            values=self.typical.values,
            class_sizes=attacker.tracing.class_sizes if attacker.tracing else torch.zeros(2),
        )
        self.workloads = {sizes: self.choices.workload(sizes) for sizes in self.choices.in_order()}
        self.least = next(iter(self.workloads))

    def fit(self, seconds: float, stage: Stages) -> tuple[Sizes, float]:
        """Return the sizes with which the audit that `stage` times ends after `seconds`, and their cost.

        Raises
        ------
        AdvgeomError
            If even the smallest sizes would take too long.
        """
        costs = self.typical
        for share in REHEARSED:
            sizes = self._best(costs, seconds, stage.elapsed)
            spare = _left(seconds, stage.elapsed) - costs.total(self.workloads[self.least])
            small = self._miniature(costs, sizes, share, min(self._allowance(sizes, seconds, share), spare))
            if small is not None:
                self.timings.append(self._rehearse(small))
                costs = self.typical.corrected(self.timings)
        sizes = self._best(costs, seconds, stage.elapsed)
        return sizes, costs.total(self.workloads[sizes])

    def _best(self, costs: Costs, seconds: float, elapsed: float) -> Sizes:
        """Take the most wanted sizes that fit."""
        left = _left(seconds, elapsed)
        for sizes, work in reversed(self.workloads.items()):
            is_last_resort = sizes.effort <= 1 and sizes._replace(effort=self.least.effort) == self.least
            if costs.total(work) <= left + is_last_resort * OVERRUN * seconds:
                return sizes
        needed = costs.total(self.workloads[self.least])
        kept = [f"--{name}" for name, size in self.given._asdict().items() if size]
        cure = f"Allow more --time, or lower {' or '.join(kept)}" if kept else "Allow more --time"
        raise AdvgeomError(
            f"This audit cannot end in {duration(seconds)}. Even with {self.least.as_options()}, it takes "
            f"about {duration(elapsed + needed)}. {cure}."
        )

    def _allowance(self, sizes: Sizes, seconds: float, share: float) -> float:
        """Return how long the rehearsal of a share of some sizes may take."""
        if not self.timings:
            return NEEDED_SHARE * seconds
        is_far = sizes.samples > FURTHEST_REACH * self.timings[-1].work.audited
        is_needed = share == REHEARSED[-1] and is_far
        return min((NEEDED_SHARE if is_needed else USUAL_SHARE) * seconds, LONGEST_REHEARSAL)

    def _miniature(self, costs: Costs, sizes: Sizes, share: float, allowance: float) -> Sizes | None:
        """Shrink the sizes for the next rehearsal. There is none if it would be too long, or too small."""
        fewest = LEAST_GROWTH * self.timings[-1].work.audited if self.timings else 1
        samples = max(fewest, round(share * sizes.samples))
        while fewest <= samples < sizes.samples:
            small = self.choices.in_miniature(sizes, samples)
            seconds = replace(costs, workers=1).seconds(self.choices.workload(small, self.probed))
            if sum(seconds.values()) - seconds["Writing the report"] <= allowance:
                return small
            samples = math.floor(samples * SHRINKING)
        return None

    def _rehearse(self, sizes: Sizes) -> Timing:
        """Run the audit's stages at some sizes. Nothing of that is saved, or shared with other workers."""
        stage, options = _Rehearsal(), replace(self.options, rubbish=sizes.rubbish)
        with Runner().as_current():
            result = run_stages("", self.models, self._setup(sizes), options, stage, out=None, expected=0)
        work = replace(self.choices.workload(sizes, self.probed), attacked=int(result.attacked.sum()))
        return Timing(work, stage.seconds, LATER_NOISE if self.timings else FIRST_NOISE)

    def _setup(self, sizes: Sizes) -> Setup:
        options = sizes.applied_to(self.run_options)
        return self.subjects.setup([self.classifier], options, sizes.samples, held_out=self.probed)


def _left(seconds: float, elapsed: float) -> float:
    """Return the seconds that are left for the audit's own stages."""
    return max(seconds - elapsed, LEAST_LEFT * seconds)


class _Rehearsal(Stages, event.Listener):
    """Stages whose times leave out Numba's compiling, which the audit itself will not repeat."""

    def __init__(self) -> None:
        super().__init__()
        self._starts: list[float] = []
        self._compiling = 0.0

    @property
    def elapsed(self) -> float:
        return super().elapsed - self._compiling

    @contextmanager
    def __call__(self, description: str) -> Iterator[None]:
        with event.install_listener("numba:compiler_lock", self), super().__call__(description):
            yield

    def on_start(self, _: event.Event) -> None:
        self._starts.append(stages.clock())

    def on_end(self, _: event.Event) -> None:
        began = self._starts.pop()
        if not self._starts:  # Compiling nests, and other threads wait for it.
            self._compiling += stages.clock() - began
