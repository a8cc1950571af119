"""The sizes among which an audit that must fit a time chooses, from the least to the most wanted."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

from torch import Tensor

from advgeom.workflows.audit.geometry import NOISE_KINDS
from advgeom.workflows.audit.time_plan import Given, Sizes
from advgeom.workflows.evaluation.costs import Workload
from advgeom.workflows.evaluation.plan import Plan
from advgeom.workflows.evaluation.setup import most_held_out
from advgeom.workflows.evaluation.tracing import default_neighbours

FEWEST_ATTACKED = 4  # inputs; a median of fewer says next to nothing
FEWEST_GATED = 30  # with which a share that decides a build is known to within about 18 points
MOST_SAMPLES = 10_000  # give a share to one point, beyond which time is better spent on effort ...
MOST_VALUES = 1 << 27  # ... and so it is if each attack's examples would hold more values than this
GROWTH = 1.04  # from one number of samples to the next
# The trace's pass over this many references for each input is about a fifth of the attacks on that input.
REFERENCES_PER_SAMPLE = 200
FEWEST_PER_CLASS = 10  # references, so that an example has a few neighbours
SAMPLES_PER_RUBBISH = 5  # as in a default audit
LOWER_EFFORTS = 0.3, 0.5, 0.7  # With less, an attack lacks the two starts by which the check judges it.
HIGHER_EFFORTS = 1.4, 1.7, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 10, 12, 14, 17, 20


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The sizes that suit one model and its data.

    Attributes
    ----------
    given, k
        What the user has settled.
    is_gated
        Whether there are thresholds. A slow machine must not leave them to weak attacks or to a few inputs.
    probe
        The workload of the audit on a few inputs, with all the references that it may use.
    attackable
        Which of those inputs can be attacked, in the order in which a growing sample takes them.
    test_size, values
        The number of test inputs, and of values in each.
    class_sizes
        How many of those references each class has.
    """

    given: Given
    k: int | None
    is_gated: bool
    probe: Workload
    attackable: Tensor
    test_size: int
    values: int
    class_sizes: Tensor

    def in_order(self) -> Iterator[Sizes]:
        """Yield the sizes from the least wanted up. The first is also the cheapest.

        Weak attacks overstate robustness, while few samples only widen the intervals. So the effort falls
        below 1 only after the samples are at their fewest and the trace is gone.
        """
        effort = self.given.effort
        lower = () if effort is not None or self.is_gated else LOWER_EFFORTS
        growing = [self._at(scale, effort or 1) for scale in self._scales()]
        untraced = [one._replace(references=self.given.references or 0) for one in growing]
        yield from (untraced[0]._replace(effort=less) for less in lower)
        yield from untraced
        yield from growing
        yield from (growing[-1]._replace(effort=more) for more in (HIGHER_EFFORTS if effort is None else ()))

    def in_miniature(self, sizes: Sizes, samples: int) -> Sizes:
        """Shrink some sizes to a number of samples, or to the fewest that leave an input to attack."""
        samples = max(samples, self.samples_for(1))
        references = min(sizes.references, self._references(samples))
        rubbish = math.ceil(sizes.rubbish * samples / sizes.samples)
        return Sizes(samples, sizes.effort, references, rubbish)

    def workload(self, sizes: Sizes, held_out: int | None = None) -> Workload:
        """Count the work of an audit of some sizes. `held_out` is as in `Subjects.setup`."""
        probe = self.probe
        references = min(sizes.references, probe.references)
        class_sizes = (self.class_sizes * references / max(1, probe.references)).ceil()
        return replace(
            probe,
            tested=min(self.test_size, sizes.samples + (held_out or most_held_out(probe.large))),
            audited=sizes.samples,
            attacked=self._attacked(sizes.samples),
            effort=sizes.effort,
            rubbish=len(NOISE_KINDS) * sizes.rubbish if probe.rubbish else 0,
            references=references,
            k=references and (self.k or default_neighbours(class_sizes)),
        )

    def samples_for(self, attacked: int) -> int:
        """Return the fewest samples of which so many inputs are attacked."""
        return next(samples for samples in count(attacked) if self._attacked(samples) >= attacked)

    def _attacked(self, samples: int) -> float:
        unseen = max(0, samples - len(self.attackable))
        return int(self.attackable[:samples].sum()) + unseen * self.probe.attacked / self.probe.audited

    def _scales(self) -> Iterator[int]:
        """Yield growing numbers of samples, until neither those nor the references can grow."""
        scale = self.samples_for(FEWEST_GATED if self.is_gated else FEWEST_ATTACKED)
        while scale < max(self._most_samples, self.probe.references / REFERENCES_PER_SAMPLE):
            yield scale
            scale = math.ceil(GROWTH * scale)
        yield scale

    def _at(self, scale: int, effort: float) -> Sizes:
        given = self.given
        samples = min(given.samples or min(scale, self._most_samples), self.test_size)
        usual_rubbish = Plan.of(self.probe.large, samples, effort).rubbish
        rubbish = min(usual_rubbish, math.ceil(samples / SAMPLES_PER_RUBBISH))
        return Sizes(
            samples,
            effort,
            self._references(scale) if given.references is None else given.references,
            rubbish if given.rubbish is None else given.rubbish,
        )

    @property
    def _most_samples(self) -> int:
        return min(self.test_size, MOST_SAMPLES, max(1, MOST_VALUES // self.values))

    def _references(self, samples: int) -> int:
        """Keep the references in proportion, but leave the second largest class twice its neighbours."""
        if not self.probe.references:
            return 0
        wanted = max(FEWEST_PER_CLASS, 2 * (self.k or 0))
        fewest = math.ceil(self.probe.references * wanted / int(self.class_sizes.topk(2).values[1]))
        return min(self.probe.references, max(fewest, REFERENCES_PER_SAMPLE * samples))
