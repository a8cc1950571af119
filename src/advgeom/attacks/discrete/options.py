"""The values that a table's discrete variables could take. A variable is one column, or a one-hot group."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advgeom.attacks.discrete.knapsack import cost_of
from advgeom.attacks.task import Task
from advgeom.threat import ThreatModel

# A whole-number column offers evenly spread values, which are all of them if few are in reach.
FEWEST_VALUES, MOST_VALUES, SHARED_VALUES = 4, 64, 2048
MOST_CODES = 4096  # of a categorical column; of more, an even spread is tried
NEARBY = (0, 1, -1, 2, -2, 3, -3, 5, -5, 8, -8, 13, -13, 21, -21)  # steps from its present value, besides
ROUNDING = 1e-3  # of a step, when a limit is turned into a number of steps


@dataclass(frozen=True)
class Menu:
    """The options of all variables, one variable after another. They are the same for every row.

    Attributes
    ----------
    owner
        Each column's variable. Continuous columns have one number more than the last.
    ends
        Where each variable's options begin, and at last where they end.
    variable, column
        Of each option.
    spread
        For each option of a single column, how many evenly spread values that column offers.
    place
        An option's number within its variable. The first leaves it unchanged. A group's second takes its 1
        away, and the others move the 1 to their column. A single column's spread comes next, then `NEARBY`.
    """

    owner: Tensor
    ends: Tensor
    variable: Tensor
    column: Tensor
    spread: Tensor
    place: Tensor

    @staticmethod
    def of(threat: ThreatModel) -> "Menu":
        """Lay out the options for a threat model with discrete columns."""
        assert threat.columns is not None
        kinds = threat.columns.to(torch.device("cpu"))
        groups = [(kinds.group == number).nonzero()[:, 0].tolist() for number in range(len(kinds.optional))]
        singles = (kinds.whole & (kinds.group < 0)).nonzero()[:, 0].tolist()
        usual = min(max(FEWEST_VALUES, SHARED_VALUES // max(1, len(singles))), MOST_VALUES)
        values = (threat.upper - threat.lower + 1).view(-1, len(kinds.whole)).amax(0).tolist()
        owner = torch.full_like(kinds.group, len(groups) + len(singles))
        columns: list[list[int]] = []
        spreads = []
        for members in groups:
            owner[members] = len(columns)
            columns.append([members[0], members[0], *members])
            spreads.append(0)
        for single in singles:
            owner[single] = len(columns)
            spreads.append(int(min(values[single], MOST_CODES if kinds.codes[single] else usual)))
            nearby = min(len(NEARBY), usual - 1) if values[single] > spreads[-1] else 0
            columns.append([single] * (1 + spreads[-1] + nearby))
        counts = torch.tensor([len(one) for one in columns])
        ends = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        variable = torch.repeat_interleave(counts)
        column = torch.tensor([column for one in columns for column in one])
        parts = owner, ends, variable, column, torch.tensor(spreads)[variable]
        place = torch.arange(len(variable)) - ends[variable]
        return Menu(*(part.to(threat.lower.device) for part in (*parts, place)))

    def summed(self, values: Tensor) -> Tensor:
        """Add up (rows, columns) values over each variable, and give each option its variable's sum."""
        return values.new_zeros(len(values), len(self.ends)).index_add_(1, self.owner, values)[
            :, self.variable
        ]


@dataclass(frozen=True)
class Options:
    """What each option of a menu means for each row, as perturbations of its clean input.

    Attributes
    ----------
    move
        The change of the option's column, as (rows, options).
    vacates
        Whether the option also removes its group's clean 1.
    vacancy
        The change that this removal makes, as (rows, columns).
    cost
        As the knapsack counts it. It is infinite where the rules forbid the option.
    """

    menu: Menu
    move: Tensor
    vacates: Tensor
    vacancy: Tensor
    cost: Tensor

    @staticmethod
    def of(menu: Menu, task: Task, anchor: Tensor, reach: Tensor) -> "Options":
        """List the options within each row's `reach`, with finer steps around the perturbation `anchor`."""
        threat, kinds = task.threat, task.threat.columns
        assert kinds is not None
        step = threat.perturbation(torch.zeros_like(anchor), torch.ones_like(anchor))
        vacancy = -step * ((task.clean == 1) & (kinds.group >= 0))
        grouped = menu.spread == 0
        steps, offered = _steps_of_single_columns(menu, task, anchor, reach, step)
        occupied = (vacancy != 0)[:, menu.column]
        move = step[:, menu.column] * steps.where(~grouped, (menu.place > 1) & ~occupied)
        vacates = grouped & ((menu.place == 1) | (move != 0))

        low, high = task.box
        may_be_empty = torch.cat([kinds.optional, kinds.optional.new_zeros(1)])[kinds.group[menu.column]]
        in_box = (move != 0) & (high >= (1 - ROUNDING) * step)[:, menu.column]
        may_leave = menu.summed((low > (1 - ROUNDING) * vacancy).to(low)) == 0
        allowed = offered.where(~grouped, may_leave & in_box.where(menu.place > 1, may_be_empty))
        size = move.sign().mul_(step[:, menu.column]).where(kinds.codes[menu.column], move)
        entering = cost_of(size, threat.norm)
        leaving = menu.summed(cost_of(vacancy, threat.norm)) * vacates
        cost = entering.maximum(leaving) if threat.norm == math.inf else entering + leaving
        return Options(menu, move, vacates, vacancy, cost.where(allowed | (menu.place == 0), math.inf))

    def linear_gain(self, gradient: Tensor, anchor: Tensor) -> Tensor:
        """Estimate what each option adds to the margin, in place of its variable's value in `anchor`."""
        summed = self.menu.summed
        removal = summed(gradient * self.vacancy) * self.vacates
        return gradient[:, self.menu.column] * self.move + removal - summed(gradient * anchor)

    def substituted(self, anchor: Tensor, rows: Tensor, options: Tensor) -> Tensor:
        """Return the anchor of each of `rows`, with one variable set to the corresponding option."""
        own = self.menu.owner == self.menu.variable[options, None]
        trial = (self.vacancy[rows] * self.vacates[rows, options, None]).where(own, anchor[rows])
        return trial.scatter_add_(1, self.menu.column[options, None], self.move[rows, options, None])

    def assembled(self, chosen: Tensor) -> Tensor:
        """Return the perturbation that has one option of each variable, and no continuous part."""
        vacated = self.vacates.gather(1, chosen)[:, self.menu.owner.clamp_max(chosen.shape[1] - 1)]
        return (self.vacancy * vacated).scatter_add_(1, self.menu.column[chosen], self.move.gather(1, chosen))


def _steps_of_single_columns(
    menu: Menu, task: Task, anchor: Tensor, reach: Tensor, step: Tensor
) -> tuple[Tensor, Tensor]:
    """Return how many steps each option of a single column takes, and whether it is on offer."""
    assert task.threat.columns is not None
    radius = reach[:, None].where(~task.threat.columns.codes & (task.threat.norm != 0), math.inf)
    low, high = task.finite_box
    least = (low.maximum(-radius) / step - ROUNDING).ceil()[:, menu.column]
    most = (high.minimum(radius) / step + ROUNDING).floor()[:, menu.column]
    stride = ((most - least) / (menu.spread - 1).clamp_min(1)).clamp_min(1)
    is_nearby = menu.place > menu.spread
    offsets = anchor.new_tensor(NEARBY)[(menu.place - menu.spread - 1).clamp(0, len(NEARBY) - 1)]
    nearby = (anchor / step)[:, menu.column] + offsets
    steps = nearby.where(is_nearby, least + (menu.place - 1) * stride).round_() * (menu.place > 0)
    return steps, (steps >= least) & (steps <= most) & (steps != 0) & (~is_nearby | (stride > 1))
