"""The inputs of the experiments: small data sets for a smoke run, and the choice of test rows."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from advgeom.data import Data, load
from advgeom.data.natural import PIXEL_NORM, gray
from advgeom.models.borrowing import placement

# The sizes of a smoke run's data sets: just enough for its tiny networks to learn something.
SMOKE_TRAIN_ROWS = 1200
SMOKE_TEST_ROWS = 300
# The test rows classified in one pass. A larger batch would classify more rows than are needed.
BATCH = 250


def smoke_data() -> dict[str, Data]:
    """Make small sets of small images from the bundled digits, under the names of the papers' data sets."""
    digits = load("digits")
    train = _permutation(len(digits.y_train), 0)[:SMOKE_TRAIN_ROWS]
    test = _permutation(len(digits.y_test), 0)[:SMOKE_TEST_ROWS]

    def transformed(name: str, transform: Callable[[Tensor], Tensor]) -> Data:
        x_train = transform(digits.x_train[train])
        x_test = transform(digits.x_test[test])
        return Data.from_arrays(x_train, digits.y_train[train], x_test, digits.y_test[test], name=name)

    def central_patch(x: Tensor) -> Tensor:
        return PIXEL_NORM * nn.functional.layer_norm(x[:, :, 10:18, 10:18], (1, 8, 8))

    tint = torch.tensor([1, 0.8, 0.6])[:, None, None]
    tinted = transformed("tinted digits", lambda x: nn.functional.avg_pool2d(x, 3) * tint)
    return {
        "mnist": transformed("digits", lambda x: nn.functional.adaptive_avg_pool2d(x, 16)),
        "cifar10": tinted,
        "gray-cifar10": gray(tinted),
        "vanhateren": transformed("patches of digits", central_patch),
    }


def outputs(model: nn.Module, x: Tensor) -> Tensor:
    """Run a model on its own device, a batch at a time, and return its outputs on the CPU."""
    device, dtype = placement(model, x[:2])
    with torch.no_grad():
        return torch.cat([model(part.to(device, dtype)).cpu() for part in x.split(BATCH)])


def is_correct(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Mark the inputs that a model classifies correctly."""
    return outputs(model, x).argmax(1) == y


def correct(data: Data, models: list[nn.Module], rows: Tensor, most: int | None = None) -> Tensor:
    """Return the first `most` of these test rows that every model classifies correctly."""
    found: list[Tensor] = []
    for part in rows.split(BATCH):
        right = [is_correct(model, data.x_test[part], data.y_test[part]) for model in models]
        found.append(part[torch.stack(right).all(0)])
        if most is not None and sum(map(len, found)) >= most:
            break
    return torch.cat(found)[:most]


def shuffled(data: Data, seed: int) -> Tensor:
    """Return all test rows, in an order that depends on the seed alone."""
    return _permutation(len(data.x_test), seed)


def _permutation(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))
