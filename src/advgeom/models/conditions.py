"""What belongs to each input besides its own values: further inputs of the model, and a goal of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_tensor
from advgeom.models.borrowing import Model

Margin = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Conditions:
    """Tensors with one row per input, which must follow that input into every batch.

    Attributes
    ----------
    extra_inputs
        The model's further arguments, by position or by keyword.
    y
        What each input's output is held against: its row of labels, or whatever `margin` takes.
    chosen
        For a multi-label model, the one label of each input that must flip, or None if any will do.
    margin
        The user's function of the model's output and `y`, or None.
    """

    extra_inputs: Mapping[int | str, Tensor] = field(default_factory=dict)
    y: Tensor | None = None
    chosen: Tensor | None = None
    margin: Margin | None = None

    def __bool__(self) -> bool:
        return bool(self.extra_inputs) or self.y is not None or self.margin is not None

    def __getitem__(self, rows: Tensor) -> "Conditions":
        def select(values: Tensor) -> Tensor:
            if not len(values):  # Without any inputs, a model is tried on zeros.
                return values.new_zeros(len(rows), *values.shape[1:])
            return values[rows.to(values.device)]

        return self._map(select)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Conditions":
        """Move the tensors to a model's device, and those with floating-point values to its type."""
        return self._map(lambda values: values.to(device, dtype if values.is_floating_point() else None))

    def bind(self, model: Callable[..., Any]) -> Model:
        """Return the model as a function of the attacked input alone, for a batch of exactly these rows."""
        if not self.extra_inputs:
            return model

        def run(x: Tensor) -> Any:
            given = {key: values.clone() for key, values in self.extra_inputs.items()}  # it may write to them
            assert all(len(values) == len(x) for values in given.values()), "select the rows with `at`"
            by_name = {key: values for key, values in given.items() if isinstance(key, str)}
            return model(x, *(values for key, values in given.items() if key not in by_name), **by_name)

        return run

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Conditions":
        y, chosen = (None if values is None else change(values) for values in (self.y, self.chosen))
        extra_inputs = {key: change(values) for key, values in self.extra_inputs.items()}
        return replace(self, extra_inputs=extra_inputs, y=y, chosen=chosen)


def as_extra_inputs(value: Any, n: int) -> dict[int | str, Tensor]:
    """Check a model's further inputs: None, one tensor, a tuple of them, or a dict of keyword arguments."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        value = dict(enumerate(value if isinstance(value, tuple | list) else [value]))
    return {key: as_rows(values, n, f"extra_inputs[{key!r}]") for key, values in value.items()}


def as_rows(value: Any, n: int, name: str) -> Tensor:
    """Check that `value` has one row for each of n inputs, and return it as a tensor."""
    rows = as_tensor(value, name)
    if rows.shape[:1] != (n,):
        raise AdvgeomError(
            f"{name} has shape {tuple(rows.shape)}, but needs one row for each of the {n} inputs. Repeat a "
            "value that all inputs share, or put it in a function that wraps the model."
        )
    return rows
