"""What `audit(time=...)` is given and what it decides, as plain values."""

import re
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple

from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.core.validation import require_positive
from advgeom.report.words import exactly
from advgeom.workflows.evaluation.options import RunOptions

Time = str | float | timedelta
NUMBER = r"(\d+\.?\d*|\.\d+)"
WRITTEN_TIME = re.compile(rf"(?:{NUMBER}h)?(?:{NUMBER}m(?:in)?)?(?:{NUMBER}s?)?")
UNIT_SECONDS = 3600, 60, 1


def as_seconds(time: Time) -> float:
    """Read the option `time`. A number without a unit means seconds.

    Examples
    --------
    >>> as_seconds("1h30m"), as_seconds("1.5 min"), as_seconds(45)
    (5400.0, 90.0, 45.0)
    """
    if isinstance(time, str):
        written = WRITTEN_TIME.fullmatch("".join(time.lower().split()))
        if written is None:
            raise AdvgeomError(f"time is {time!r}. Write it as in 90s, 10m or 1h30m.")
        time = sum(float(part or 0) * unit for part, unit in zip(written.groups(), UNIT_SECONDS, strict=True))
    seconds = time.total_seconds() if isinstance(time, timedelta) else time
    require_positive("time", seconds)
    return float(seconds)


class Sizes(NamedTuple):
    """The options of `audit` that a time decides."""

    samples: int
    effort: float
    references: int
    rubbish: int

    def applied_to(self, options: RunOptions) -> RunOptions:
        """Put the sizes into a run's options. `rubbish` is none of those."""
        return replace(options, samples=self.samples, effort=self.effort, references=self.references)

    def as_options(self) -> str:
        """Write the sizes as on the command line."""
        return " ".join(f"--{name} {exactly(size)}" for name, size in self._asdict().items())


class Given(NamedTuple):
    """The same options as the user gave them. Those that are None are left to the time."""

    samples: int | None
    effort: float | None
    references: int | None
    rubbish: int | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TimePlan(Result):
    """The sizes that were chosen to fit a time. Passing them to `audit` repeats the run on any machine.

    Attributes
    ----------
    samples, effort, references, rubbish
        As in `audit`.
    time, expected
        The seconds that were allowed, and those that the plan was expected to take.
    key
        A hash of the model, the data and the options, by which a later run knows the plan as its own.
    """

    samples: int
    effort: float
    references: int
    rubbish: int
    time: float
    expected: float
    key: str

    @property
    def sizes(self) -> Sizes:
        """The four options."""
        return Sizes(self.samples, self.effort, self.references, self.rubbish)

    def notes(self, given: Given) -> list[str]:
        """Give a sentence for each cut that changes what the audit can say."""
        notes = []
        if given.effort is None and self.effort < 1:
            notes.append(
                f"To fit the time, the attacks ran at an effort of {self.effort:g}. Weaker attacks overstate "
                "robustness, so allow more time before you rely on these numbers."
            )
        if given.references is None and not self.references:
            notes.append("To fit the time, nothing is traced.")
        return notes

    def summary(self) -> dict[str, Any]:
        """Return the entry `plan` of summary.json."""
        return self.sizes._asdict() | {"time": self.time, "expected": self.expected, "key": self.key}
