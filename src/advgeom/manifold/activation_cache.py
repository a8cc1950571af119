"""The references' activations on disk, for layers that take much longer to compute than to read."""

import zlib
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

CHECKSUM_BYTES = 4


class ActivationFile:
    """One layer's activations. Each row has its own place, and is followed by a CRC-32 of values and index.

    A row that is missing, half written or damaged reads as missing, so nothing needs a lock or a flush.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, rows: Tensor, out: Tensor, slots: Tensor) -> Tensor:
        """Read the file's `rows` into `out[slots]`, and return the mask of those that are missing."""
        missing = [True] * len(rows)
        table = out.numpy()
        with suppress(OSError), self.path.open("rb", buffering=0) as file:
            for at, (row, slot) in enumerate(zip(rows.tolist(), slots.tolist(), strict=True)):
                file.seek(row * (table[slot].nbytes + CHECKSUM_BYTES))
                file.readinto(table[slot].data)
                missing[at] = file.read(CHECKSUM_BYTES) != _checksum(table[slot].data, row)
        return torch.tensor(missing, dtype=torch.bool)

    def write(self, rows: Tensor, values: Tensor, slots: Tensor) -> None:
        """Store `values[slots]` as the file's `rows`, as far as the disk allows."""
        table = values.numpy()
        with suppress(OSError):
            self.path.touch()
            with self.path.open("r+b", buffering=0) as file:
                for row, slot in zip(rows.tolist(), slots.tolist(), strict=True):
                    file.seek(row * (table[slot].nbytes + CHECKSUM_BYTES))
                    file.write(table[slot].tobytes() + _checksum(table[slot].data, row))


def _checksum(values: memoryview, row: int) -> bytes:
    """Return a row's checksum. It is never zero, because that is what a gap in the file holds."""
    return (zlib.crc32(values, row) or 1).to_bytes(CHECKSUM_BYTES, "little")
