"""References' activations on disk, for layers that take much longer to compute than to read."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from advgeom.models.layers import Layer
from advgeom.runtime.runner import Runner


class Kept:
    """A file of rows, each at its own place and followed by a CRC-32 of its values and index.

    A row that is missing, torn or damaged just reads as missing. So nothing needs a lock or a flush.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, rows: Tensor, out: Tensor, slots: Tensor) -> Tensor:
        """Fill out[slots], and return the mask of the rows that are missing."""
        missing, table = [True] * len(rows), out.numpy()
        with suppress(OSError), self.path.open("rb", buffering=0) as file:
            for at, (row, slot) in enumerate(zip(rows.tolist(), slots.tolist(), strict=True)):
                file.seek(row * (table[slot].nbytes + 4))
                file.readinto(table[slot].data)
                missing[at] = file.read(4) != _checksum(table[slot].data, row)
        return torch.tensor(missing, dtype=torch.bool)

    def write(self, rows: Tensor, values: Tensor, slots: Tensor) -> None:
        """Store values[slots], as far as the disk allows."""
        table = values.numpy()
        with suppress(OSError):
            self.path.touch()
            with self.path.open("r+b", buffering=0) as file:
                for row, slot in zip(rows.tolist(), slots.tolist(), strict=True):
                    file.seek(row * (table[slot].nbytes + 4))
                    file.write(table[slot].tobytes() + _checksum(table[slot].data, row))


def keep(runner: Runner, wanted: Mapping[Layer, tuple[str, int]]) -> dict[Layer, Kept]:
    """Files for as many of the layers as there is room for. `wanted` gives names and bytes, dearest first."""
    files = runner.activation_files(dict(wanted.values()))
    return {layer: Kept(files[name]) for layer, (name, _) in wanted.items() if name in files}


def _checksum(values: memoryview, row: int) -> bytes:
    """Never zero, which is what a gap in the file holds."""
    return (zlib.crc32(values, row) or 1).to_bytes(4, "little")
