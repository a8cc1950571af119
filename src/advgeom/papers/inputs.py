"""What the recipes run on: the papers' data, or stand-ins made from the bundled digits."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from advgeom.data import Data, load
from advgeom.data.natural import PIXEL_NORM, gray
from advgeom.models.borrowing import placement

STAND_IN_ROWS = 1200, 300


def stand_ins() -> dict[str, Data]:
    """Small sets of small images, under the names of the real ones."""
    digits, (train, test) = load("digits"), STAND_IN_ROWS
    rows = [
        torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
        for y in (digits.y_train, digits.y_test)
    ]

    def made(name: str, change: Callable[[Tensor], Tensor]) -> Data:
        return Data.from_arrays(
            change(digits.x_train[rows[0][:train]]),
            digits.y_train[rows[0][:train]],
            change(digits.x_test[rows[1][:test]]),
            digits.y_test[rows[1][:test]],
            name=name,
        )

    def patches(x: Tensor) -> Tensor:
        return PIXEL_NORM * nn.functional.layer_norm(x[:, :, 10:18, 10:18], (1, 8, 8))

    tint = torch.tensor([1, 0.8, 0.6])[:, None, None]
    tinted = made("tinted digits", lambda x: nn.functional.avg_pool2d(x, 3) * tint)
    return {
        "mnist": made("digits", lambda x: nn.functional.adaptive_avg_pool2d(x, 16)),
        "cifar10": tinted,
        "gray-cifar10": gray(tinted),
        "vanhateren": made("patches of digits", patches),
    }


def correct(data: Data, models: list[nn.Module], rows: Tensor, most: int | None = None) -> Tensor:
    """The first `most` of these test rows that every model classifies correctly."""
    found: list[Tensor] = []
    with torch.no_grad():
        for part in rows.split(250):
            x, y = data.x_test[part], data.y_test[part]
            right = [model(x.to(*placement(model, x))).argmax(1).cpu() == y for model in models]
            found.append(part[torch.stack(right).all(0)])
            if most is not None and sum(map(len, found)) >= most:
                break
    return torch.cat(found)[:most]


def shuffled(data: Data, seed: int) -> Tensor:
    """All test rows, in an order that depends on the seed alone."""
    return torch.randperm(len(data.x_test), generator=torch.Generator().manual_seed(seed))
