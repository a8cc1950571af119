"""What an audit records of the training inputs that lie nearest to its examples."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.core.results import Result


class Neighbour(NamedTuple):
    """One training input. `content` is None unless the audit holds it."""

    row: int
    name: str
    label: int
    content: Tensor | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Neighbours(Result):
    """The training inputs that an audit's traces name. `neighbours[row]` is the one in a training row.

    Attributes
    ----------
    indices
        Their rows in the training set, in ascending order.
    names, labels
        The file name or row of each in the user's own data, and its class.
    shown, contents
        The ascending rows of those whose values are held, and those values. Results get passed on, so there
        are none unless the data set is a published one or the user asked for them.
    """

    indices: Tensor
    names: list[str]
    labels: Tensor
    shown: Tensor
    contents: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, row: int) -> Neighbour:
        place, shown = _place(self.indices, row), _place(self.shown, row)
        if place is None:
            raise KeyError(row)
        content = None if shown is None else self.contents[shown]
        return Neighbour(int(row), self.names[place], int(self.labels[place]), content)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        return {"index": self.indices, "name": self.names, "label": self.labels}

    def summary(self) -> dict[str, Any]:
        """Return how many training inputs are named, and of how many the values are held."""
        return {"named": len(self), "shown": len(self.shown)}


def _place(ascending: Tensor, row: int) -> int | None:
    place = int(torch.searchsorted(ascending, row))
    return place if place < len(ascending) and ascending[place] == row else None
