"""Testing whether a model's answer for an input depends on chance, or on the other inputs in its batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.seeding import generator_states
from advgeom.models.outputs import magnitude

REPEATS = 32  # passes that miss a change in one pass of five with a probability below 0.001
REPEATS_AFTER_A_DRAW = 256  # for a model that was seen to draw random numbers, which may rarely matter
FEW_REPEATS = 2  # where queries count; rarer randomness still shows when examples are judged
RANDOM_SPREAD = 1e-3  # a change of the logits between passes, as a share of their size, that is no rounding
# Other rows may move a row's logits by this share of their range. Dynamic quantisation stays below it.
BATCH_SPREAD = 0.05


def logits_vary(run: Callable[[], Tensor], precision: float, *, costly: bool, capped: bool) -> bool:
    """Say whether repeated runs give logits that differ by more than rounding.

    A `costly` model gets few repeats unless it draws random numbers, and one whose queries are `capped`
    always does.
    """
    states = generator_states()
    first = run()
    limit = max(RANDOM_SPREAD, 4 * precision) * magnitude(first)
    repeats = FEW_REPEATS if costly or capped else REPEATS
    if generator_states() != states and not capped:
        repeats = REPEATS_AFTER_A_DRAW
    for _ in range(repeats):
        again = run()
        if not torch.equal(again, first) and ((again - first).nan_to_num(0).abs().amax(1) > limit).any():
            return True
    return False


def require_batch_independence(run: Callable[[Tensor], Tensor], n: int, precision: float) -> None:
    """Refuse a model whose answer for one input depends on the others in its batch.

    `run` gives the logits for some rows of a sample of n. Two rows are each tried among the other rows, and
    among copies of themselves.
    """
    together = run(torch.arange(n)).nan_to_num(0, 0, 0)
    leading = together.topk(2)
    allowed = BATCH_SPREAD * (leading.values.max() - leading.values.min())
    allowed += 8 * precision * magnitude(together).max()
    for row in range(min(2, n)):
        apart = run(torch.full((n,), row))[row].nan_to_num(0, 0, 0)
        if (apart - together[row])[leading.indices[row]].diff().abs() > allowed:
            raise AdvgeomError(
                "The model's answer for one input depends on the other inputs in its batch, as with "
                "batch statistics (track_running_stats=False), so an input has no one class. Give the "
                "model fixed statistics, or pass batch_size=1 if it is deployed on single inputs."
            )
