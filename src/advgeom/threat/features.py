"""Turning `Constraints` into tensors with a value for each feature of some inputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import broadcast_to_inputs
from advgeom.threat.constraints import Constraints


class Freedom(NamedTuple):
    """Where each feature may go. Both tensors have the inputs' shape, with one row if all inputs agree."""

    may_fall: Tensor
    may_rise: Tensor


def find_freedom(rules: Constraints, x: Tensor) -> Freedom | None:
    """Combine the mask, the fixed columns, the directions and the missing values. None means all are free."""
    rising, falling = rules.indices(rules.increasing, x), rules.indices(rules.decreasing, x)
    for column in sorted(set(rising) & set(falling)):
        raise AdvgeomError(
            f"The constraints contradict each other: {rules.describe(column)} may only rise and only fall. "
            "List it once, or as fixed."
        )
    free = torch.ones(1, *x.shape[1:], dtype=torch.bool, device=x.device)
    free[:, rules.indices(rules.fixed, x)] = False
    if rules.mask is not None:
        free = free & broadcast_to_inputs(rules.mask.to(x.device), x, "mask")
    if rules.scale is not None:
        free = free & (_scale(rules, x) > 0).to(x.device)
    if rules.missing and x.isnan().any():
        free = free & ~_missing(rules, x)
    if free.all() and not rising and not falling:
        return None
    freedom = Freedom(free.clone(), free.clone())
    freedom.may_fall[:, rising] = False
    freedom.may_rise[:, falling] = False
    return freedom


def find_units(rules: Constraints, x: Tensor) -> Tensor | None:
    """Return each feature's unit, shaped like a batch of one. A fixed feature of scale 0 gets 1."""
    if rules.scale is None:
        return None
    scale = _scale(rules, x)
    return scale.where(scale > 0, 1).to(torch.promote_types(x.dtype, torch.float32)).to(x.device)


def _scale(rules: Constraints, x: Tensor) -> Tensor:
    return broadcast_to_inputs(rules.scale, x[:1], "scale")


def _missing(rules: Constraints, x: Tensor) -> Tensor:
    """Mark the missing values. One of them in a one-hot group leaves its whole category unknown."""
    missing = x.isnan()
    for group in (*rules.one_hot, *rules.at_most_one):
        columns = rules.indices(group, x)
        missing[:, columns] = missing[:, columns].any(1, keepdim=True)
    return missing
