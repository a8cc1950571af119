"""Random numbers that belong to a row, so that no result depends on what else is in the batch.

A row's key comes from its values and the seed. A draw is a stretch of one fixed random table that
starts where the key says, which needs no state and costs a single copy.
"""

import zlib
from functools import lru_cache

import torch
from torch import Tensor

STARTS = 262_139  # the places in the table at which a draw can begin; a prime, so that keys spread evenly
_MODULUS, _MULTIPLIER = 2**31 - 1, 48_271  # Park and Miller's generator


def keys(rows: Tensor, seed: int) -> Tensor:
    """Derive each row's key from its values and the seed."""
    salt = zlib.crc32(str(seed).encode())
    sums = [zlib.crc32(row.tobytes(), salt) for row in rows.flatten(1).float().cpu().numpy()]
    return torch.tensor(sums, dtype=torch.int64, device=rows.device)


def fork(key: Tensor, branch: Tensor | int) -> Tensor:
    """Return another key for each branch."""
    return (key + branch + 1) * _MULTIPLIER % _MODULUS


def draw(key: Tensor, count: int, dtype: torch.dtype, *, normal: bool = False) -> Tensor:
    """Return `count` values for each key: uniform in (0, 1), or standard normal."""
    table = _table(STARTS + (1 << max(16, count.bit_length())), normal, dtype, key.device)
    return table.unfold(0, count, 1)[key % STARTS]


@lru_cache(maxsize=4)
def _table(length: int, normal: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    values = (torch.randint(1 << 23, (length,), generator=torch.Generator().manual_seed(0)) + 0.5) / (1 << 23)
    return (torch.special.ndtri(values) if normal else values).to(device, dtype)
