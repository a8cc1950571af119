"""The units in which a run measures distances, and the rules that its examples keep."""

from dataclasses import dataclass, field
from typing import Any, Literal

from advgeom.core.results import Result
from advgeom.data.limits import unnamed_units

Units = Literal["std", "raw", "custom"]
UNIT_WORDS: dict[Units, str] = {
    "std": "standard deviations",
    "raw": "the inputs' own units",
    "custom": "units of the given scale",
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Rules(Result):
    """What a run's distances mean. The defaults describe a run without constraints.

    Attributes
    ----------
    units
        "std" is each column's standard deviation, "raw" the inputs' own units, and "custom" a given scale.
    implied
        Whether the units are a table's default, which the user did not name.
    sentences
        The rules in words. There are none for a run without constraints on data that is no table.
    listed
        The names of a table's columns under each rule that holds for some, such as "fixed" or "integer".
    """

    units: Units = "raw"
    implied: bool = False
    sentences: list[str] = field(default_factory=list)
    listed: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def unit_words(self) -> str:
        """The units, as the end of "Distances are in ..."."""
        return UNIT_WORDS[self.units]

    def require_named_units(self, subject: str) -> None:
        """Refuse a budget or threshold on a table unless the user has said which units it is in.

        Raises
        ------
        AdvgeomError
            If the units are `implied`. The message starts with `subject`, such as "The budget".
        """
        if self.implied:
            raise unnamed_units(subject)

    def summary(self) -> dict[str, Any]:
        """Return the units and the rules, under their names in summary.json."""
        return {"units": self.units, "rules": {"sentences": self.sentences, "columns": self.listed}}
