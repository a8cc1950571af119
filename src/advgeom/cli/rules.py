"""The options that say which examples are valid: units, bounds, a mask, and a table's columns by name."""

import csv
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from advgeom.cli import options


class Units(StrEnum):
    """The units in which distances on a table can be measured."""

    std = "std"
    raw = "raw"


def _columns_option(meaning: str) -> Any:
    return Option(metavar=options.COLUMNS, help=meaning)


@dataclass(frozen=True)
class RuleOptions:
    """Those options, as they stand on the command line."""

    units: Annotated[
        Units | None,
        Option(
            help="For a table: std measures in standard deviations, and raw in the columns' own units. A "
            "budget or threshold needs it.  [default: std]"
        ),
    ] = None
    bounds: Annotated[
        str,
        Option(
            metavar="LOW,HIGH",
            help="The range of valid inputs, 'none', or ranges by column: age=18:,income=0:inf. 'auto' is "
            "a table's observed range, and otherwise 0,1, or none for features outside it.",
        ),
    ] = "auto"
    mask: Annotated[
        Path | None,
        Option(metavar="FILE", help="An image that is white, or a .npy that is 1, where inputs may change."),
    ] = None
    fixed: Annotated[list[str] | None, _columns_option("Columns that never change, such as age,race_*.")] = (
        None
    )
    increasing: Annotated[list[str] | None, _columns_option("Columns that may only rise.")] = None
    decreasing: Annotated[list[str] | None, _columns_option("Columns that may only fall.")] = None
    integer: Annotated[list[str] | None, _columns_option("Columns that stay whole numbers.")] = None
    continuous: Annotated[list[str] | None, _columns_option("Columns that need not stay whole.")] = None
    categorical: Annotated[list[str] | None, _columns_option("Columns of codes without an order.")] = None
    one_hot: Annotated[
        list[str] | None, _columns_option("The columns of one category. Repeat it for each category.")
    ] = None
    at_most_one: Annotated[
        list[str] | None, _columns_option("The same for dummy columns that leave one level out.")
    ] = None
    scale: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=UNIT", help="The change that counts as 1, such as income=1000,age=5."),
    ] = None
    no_default_rules: Annotated[
        bool,
        Option(
            "--no-default-rules",
            help="Guess no whole numbers, one-hot groups, ranges or constant columns from a table.",
        ),
    ] = False

    def rule_keywords(self) -> dict[str, Any]:
        """Parse the options into the keywords `units`, `bounds`, `mask` and `constraints`."""
        entries = _split([self.bounds]) if "=" in self.bounds else [self.bounds]
        overall = ",".join(entry for entry in entries if "=" not in entry) or "auto"
        by_name: dict[str, Any] = {
            "fixed": _split(self.fixed),
            "increasing": _split(self.increasing),
            "decreasing": _split(self.decreasing),
            "integer": _split(self.integer),
            "continuous": _split(self.continuous),
            "categorical": _split(self.categorical),
            "one_hot": [_group(text) for text in self.one_hot or ()],
            "at_most_one": [_group(text) for text in self.at_most_one or ()],
            "bounds": dict(_range(entry) for entry in entries if "=" in entry),
            "scale": dict(map(_unit, _split(self.scale))),
        }
        from advgeom.data import ColumnRules

        rules = ColumnRules(**by_name, defaults=not self.no_default_rules)
        return {
            "units": self.units and self.units.value,
            "bounds": "auto" if overall.lower() == "auto" else options.bounds(overall),
            "mask": self.mask,
            "constraints": None if rules == ColumnRules() else rules,
        }


def _split(texts: list[str] | None) -> list[str]:
    """Split each text at its commas, as a line of CSV, so that a name with a comma can stand in quotes."""
    lines = (
        next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), []) for text in texts or ()
    )
    return [name.strip() for line in lines for name in line if name.strip()]


def _group(text: str) -> list[str] | str:
    """Parse the columns of one category. A single name is a pattern for all of them."""
    names = _split([text])
    return names[0] if len(names) == 1 else names


def _range(entry: str) -> tuple[str, tuple[float | None, float | None]]:
    name, _, limits = entry.rpartition("=")
    if limits.count(":") != 1:
        raise BadParameter(f"{entry!r} is no range like age=18:90 or income=0:.", param_hint="--bounds")
    # An empty end keeps its default.
    low, high = (options.bound(side) if side.strip() else None for side in limits.split(":"))
    return name.strip(), (low, high)


def _unit(entry: str) -> tuple[str, float]:
    name, _, unit = entry.rpartition("=")
    if not name:
        raise BadParameter(f"{entry!r} is no unit like income=1000.", param_hint="--scale")
    return name.strip(), options.number(unit, "--scale")
