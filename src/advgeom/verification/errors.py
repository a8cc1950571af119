"""The two ways in which certification stops."""

from advgeom.core.errors import AdvgeomError


class UnsupportedModelError(AdvgeomError):
    """The model does something that the verifier cannot bound."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The model cannot be certified, because {reason}. Attacks still apply to it, and "
            "docs/certifying.md lists what can be certified."
        )
        self.reason = reason


class UnsoundProofError(RuntimeError):
    """A confirmed adversarial example lies inside a proven radius, which is an error in advgeom."""
