"""What an audit records of the training inputs that lie nearest to its examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.core.results import Result
from advgeom.data import Data
from advgeom.manifold import Trace
from advgeom.manifold.result import NO_NEIGHBOUR

SHOWN_PER_LAYER = 3  # neighbours of an example whose values are held, as many as the report shows
MOST_VALUES = 1 << 22  # of all those together, which is 16 MB and more than a page can embed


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

    @staticmethod
    def of(
        data: Data, traces: Mapping[str, Trace], shown: Sequence[Trace], order: Tensor
    ) -> "Neighbours | None":
        """Name the neighbours in some traces and their controls, or return None if there are no traces.

        Values are held for the neighbours in the traces `shown`, by their rows in `order` while they fit.
        """
        paths = [one for path in traces.values() for one in (path, *path.controls.values())]
        if not paths:
            return None
        rows = torch.cat([path.neighbours.flatten() for path in paths if path.neighbours is not None])
        rows = rows[rows != NO_NEIGHBOUR].unique()
        held = rows[:0]
        if shown:
            nearest = [
                path.neighbours[order, :, :SHOWN_PER_LAYER] for path in shown if path.neighbours is not None
            ]
            in_order = dict.fromkeys(torch.stack(nearest, 1).flatten().tolist())
            wanted = [row for row in in_order if row != NO_NEIGHBOUR]
            held = rows.new_tensor(sorted(wanted[: MOST_VALUES // data.x_train.shape[1:].numel()]))
        return Neighbours(
            indices=rows,
            names=data.origins("train", rows),
            labels=data.y_train.cpu()[rows],
            shown=held,
            contents=data.x_train[held].cpu(),
        )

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
