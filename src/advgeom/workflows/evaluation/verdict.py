"""The check's verdict in words. Pages, the terminal and the gates all take them from here."""

from typing import NamedTuple

from advgeom.attacks import Check
from advgeom.report.words import listing


class Verdict(NamedTuple):
    """What a check means for a reader.

    Attributes
    ----------
    trusted
        Whether the run's distances may be relied on, and so whether a gate may pass.
    label
        The verdict in a word.
    meaning
        A sentence on what follows from it.
    reasons
        A sentence for each test that failed.
    """

    trusted: bool
    label: str
    meaning: str
    reasons: list[str]

    @staticmethod
    def of(check: Check) -> "Verdict":
        """Put a check into words."""
        if check.verdict == "adaptive":
            meaning = (
                f"The model masks its gradient, so it was attacked adaptively: {listing(check.adaptations)}. "
                "Those attacks passed the tests."
            )
            return Verdict(True, "adaptive", meaning, [])
        if check.verdict == "gradient-free":
            meaning = (
                "The model gives no gradients, so its distances are looser upper bounds. None of "
                f"{len(check.findings)} tests found a failed attack."
            )
            return Verdict(True, "gradient-free", meaning, [])
        if check.verdict == "sound":
            tests = len(check.findings)
            meaning = (
                f"None of {tests} tests found a failed attack or misleading gradients (gradient masking)."
            )
            return Verdict(True, "passed", meaning, [])
        meaning = "The attacks did not work as they should, so the true distances may be much smaller."
        return Verdict(False, "unreliable", meaning, check.reasons)

    def shortfalls(self, subject: str = "The check") -> list[str]:
        """List the reasons why this verdict fails every gate, if it does."""
        return [] if self.trusted else [f"{subject} is {self.label}. {reason}" for reason in self.reasons]
