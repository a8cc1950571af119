"""Saving the references' activations, at layers that take much longer to compute than to read."""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

CHECKSUM_BYTES = 4


class ActivationTable:
    """One narrow layer's activations in memory. `table` has a row for each reference."""

    def __init__(self, table: Tensor) -> None:
        self.table = table
        self.known = torch.zeros(len(table), dtype=torch.bool)

    def read(self, rows: Tensor) -> Tensor | None:
        """Return these rows, or None if any is missing."""
        return self.table[rows] if self.known[rows].all() else None

    def write(self, rows: Tensor, table: Tensor) -> None:
        """Store `table` as these rows."""
        self.table[rows] = table.to(self.table.device)
        self.known[rows] = True


@dataclass(frozen=True)
class ActivationFile:
    """One layer's activations on disk. Each row has its own place, and ends in a CRC-32 of values and index.

    A row that is missing, half written or damaged reads as missing, so nothing needs a lock or a flush.
    """

    path: Path
    width: int
    dtype: torch.dtype

    def read(self, rows: Tensor) -> Tensor | None:
        """Return these rows, or None if any is missing."""
        table = torch.empty(len(rows), self.width, dtype=self.dtype)
        with suppress(OSError), self.path.open("rb", buffering=0) as file:
            for row, values in zip(rows.tolist(), table.numpy(), strict=True):
                file.seek(row * (values.nbytes + CHECKSUM_BYTES))
                file.readinto(values.data)
                if file.read(CHECKSUM_BYTES) != _checksum(values.data, row):
                    return None
            return table
        return None

    def write(self, rows: Tensor, table: Tensor) -> None:
        """Store `table` as these rows, as far as the disk allows."""
        with suppress(OSError):
            self.path.touch()
            with self.path.open("r+b", buffering=0) as file:
                for row, values in zip(rows.tolist(), table.contiguous().numpy(), strict=True):
                    file.seek(row * (values.nbytes + CHECKSUM_BYTES))
                    file.write(values.tobytes() + _checksum(values.data, row))


def _checksum(values: memoryview, row: int) -> bytes:
    """Return a row's checksum. It is never zero, because that is what a gap in the file holds."""
    return (zlib.crc32(values, row) or 1).to_bytes(CHECKSUM_BYTES, "little")
