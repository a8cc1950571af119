"""Coordinates for inputs in which Euclidean distance is the one that the examples' constraints define."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import Inputs, excerpt
from advgeom.threat.constraints import Constraints
from advgeom.threat.features import find_units


@dataclass(frozen=True, eq=False)
class InputSpace:
    """The units of the inputs. Without them, the column with the largest numbers would pick the neighbours.

    Each feature is divided by its unit. A category code becomes one coordinate for each code, so that any two
    codes lie one step apart. A missing value stands at its column's mean, or between all the codes.

    Attributes
    ----------
    unit, typical
        Each flat feature's unit, and the value that stands in where it is missing.
    codes
        The codes that occur in each categorical column.
    """

    unit: Tensor
    typical: Tensor
    codes: dict[int, Tensor]

    @staticmethod
    def of(
        constraints: Iterable[Constraints], references: Inputs, queries: list[Tensor]
    ) -> "InputSpace | None":
        """Find the space that some sets of examples share. None means that the inputs serve as they are."""
        stated = [
            rules for rules in constraints if rules.scale is not None or rules.categorical or rules.missing
        ]
        if not stated:
            return None
        sample = excerpt(references).cpu()
        units = [_flat_units(rules, sample) for rules in stated]
        columns = {tuple(sorted(rules.indices(rules.categorical, sample))) for rules in stated}
        if len(columns) > 1 or not all(torch.equal(unit, units[0]) for unit in units):
            raise AdvgeomError(
                "The sets of examples differ in their scale or their categorical columns, so their distances "
                "have different units. Pass each set in a call of its own."
            )
        categorical = columns.pop()
        tables = [references[:], *queries] if categorical else []
        seen = {column: torch.cat([x[:, column].cpu() for x in tables]) for column in categorical}
        codes = {column: values[~values.isnan()].unique().to(units[0]) for column, values in seen.items()}
        return InputSpace(units[0], sample.flatten(1).to(units[0]).nanmean(0).nan_to_num(), codes)

    @property
    def width(self) -> int:
        """The number of coordinates."""
        return len(self.unit) + sum(len(codes) - 1 for codes in self.codes.values())

    def coordinates(self, x: Tensor) -> Tensor:
        """Turn a batch of inputs into rows of coordinates on the CPU."""
        x = x.flatten(1).cpu().to(self.unit)
        ordered = torch.ones(len(self.unit), dtype=torch.bool)
        ordered[list(self.codes)] = False
        amounts = (x.where(~x.isnan(), self.typical) / self.unit)[:, ordered]
        categories = [
            (x[:, column, None] == codes).to(x) / (math.sqrt(2) * self.unit[column])
            for column, codes in self.codes.items()
        ]
        return torch.cat([amounts, *categories], 1)


def _flat_units(rules: Constraints, sample: Tensor) -> Tensor:
    units = find_units(rules, sample)
    ones = torch.ones(sample.shape[1:].numel(), dtype=torch.promote_types(sample.dtype, torch.float32))
    return ones if units is None else units.flatten()
