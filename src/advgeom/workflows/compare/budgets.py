"""The budgets at which a comparison measures robust accuracy, in one norm or several."""

from collections.abc import Mapping, Sequence
from typing import Any

from advgeom.attacks import Standard
from advgeom.core.errors import AdvgeomError
from advgeom.threat.norms import NAMES, NORMS

Sizes = float | Sequence[float]
BudgetChoice = Sizes | Mapping[Any, Sizes] | None
Budgets = dict[str, tuple[float, ...]]  # by the norm's name, from the smallest up


def as_budgets(budget: BudgetChoice, norm: float | str) -> Budgets:
    """Read the `budget` and `norm` of `compare`."""
    if budget is None:
        return {}
    by_norm = budget if isinstance(budget, Mapping) else {norm: budget}
    budgets: Budgets = {}
    for key, sizes in by_norm.items():
        name = _norm_name(key)
        checked = Standard(sizes, norm=NORMS[name]).budgets
        budgets[name] = tuple(sorted({*budgets.get(name, ()), *map(float, checked)}))
    return budgets


def _norm_name(key: Any) -> str:
    name = key.lower() if isinstance(key, str) else NAMES.get(key)
    if name not in NORMS:
        raise AdvgeomError(
            f"A budget is in the norm {key!r}, which does not exist. Choose from {', '.join(NORMS)}, as in "
            'budget={"linf": 8 / 255, "l2": [0.5, 1]}.'
        )
    return name
