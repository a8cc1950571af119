"""The columns of a table that take only some values: whole numbers, category codes and one-hot groups."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.threat.constraints import Constraints


@dataclass(frozen=True, eq=False)
class DiscreteColumns:
    """Which columns are discrete, and how to round them.

    Attributes
    ----------
    whole
        Marks every discrete column, since all of them hold whole numbers.
    codes
        Marks the category codes, whose values have no order.
    group
        Each column's one-hot group, or -1.
    optional
        For each group, whether a row may have no 1 in it.
    """

    whole: Tensor
    codes: Tensor
    group: Tensor
    optional: Tensor

    @staticmethod
    def of(rules: Constraints, x: Tensor) -> "DiscreteColumns | None":
        """Find the discrete columns of `x`, and check that its rows obey them. None means there are none."""
        groups = [rules.indices(one, x) for one in (*rules.one_hot, *rules.at_most_one)]
        codes, integers = rules.indices(rules.categorical, x), rules.indices(rules.integer, x)
        if not (groups or codes or integers):
            return None
        _require_one_role(rules, [column for one in (*groups, set(codes)) for column in one])
        group = torch.full((x.shape[1],), -1)
        for number, columns in enumerate(groups):
            group[columns] = number
        is_code = torch.zeros(x.shape[1], dtype=torch.bool)
        is_code[codes] = True
        whole = is_code | (group >= 0)
        whole[integers] = True
        optional = torch.arange(len(groups)) >= len(rules.one_hot)
        found = DiscreteColumns(whole, is_code, group, optional).to(x.device)
        found._require_valid(rules, x)
        return found

    def to(self, device: torch.device) -> "DiscreteColumns":
        """Return the same columns for rows on another device."""
        return replace(self, **{name: tensor.to(device) for name, tensor in vars(self).items()})

    def round(self, point: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Round each discrete column by itself, to a whole number between its limits."""
        return point.round().clamp_(low.ceil(), high.floor()).where(self.whole, point)

    def choose(self, clean: Tensor, point: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Round a point that lies within its limits, and put each group's 1 where the point is highest.

        A tie leaves the 1 where it is in `clean`.
        """
        rounded = self.round(point, low, high)
        if not len(self.optional):
            return rounded
        member = self.group.clamp_min(0).expand_as(point)
        possible = (self.group >= 0) & (high >= 1)
        claim = point.where(low <= 0, 2).where(possible, -1).nan_to_num(-1)  # a 1 that may not fall stays
        least = torch.where(self.optional, 0.5, 0).to(point).expand(len(point), -1)
        highest = claim == least.scatter_reduce(1, member, claim, "amax").gather(1, member)
        # Among the highest, the present 1 comes first and then the earliest column.
        places = torch.arange(point.shape[1], 0, -1, device=point.device).to(point)
        rank = (places + point.shape[1] * (clean == 1)).where(highest, 0)
        first = torch.ones_like(least).scatter_reduce(1, member, rank, "amax").gather(1, member)
        return (rank == first).to(point).where((self.group >= 0) & ~clean.isnan(), rounded)

    def _require_valid(self, rules: Constraints, x: Tensor) -> None:
        member = self.group >= 0
        broken = ((x != x.round()) & self.whole | (x != 0) & (x != 1) & member) & ~x.isnan()
        for row, column in broken.nonzero()[:1].tolist():
            needed = "0 or 1" if member[column] else "a whole number"
            raise AdvgeomError(
                f"Input {row} has {float(x[row, column]):g} in {rules.describe(column)}, where the "
                f"constraints need {needed}. Correct the input or the constraints."
            )
        ones = x.new_zeros(len(x), len(self.optional)).index_add_(1, self.group[member], x[:, member])
        for row, number in ((ones > 1) | (ones == 0) & ~self.optional).nonzero()[:1].tolist():
            columns = ", ".join(map(rules.describe, (self.group == number).nonzero()[:, 0].tolist()))
            raise AdvgeomError(
                f"Input {row} has {int(ones[row, number])} ones in the one-hot group of {columns}. Correct "
                "the input or the constraints; at_most_one allows a row with none."
            )


def _require_one_role(rules: Constraints, columns: list[int]) -> None:
    seen: set[int] = set()
    for column in columns:
        if column in seen:
            raise AdvgeomError(
                f"The constraints contradict each other: {rules.describe(column)} is listed twice among the "
                "one-hot groups and category codes. List it once."
            )
        seen.add(column)
