"""Where each input of a data set came from, in the words with which its owner would look it up."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PureWindowsPath

import numpy as np
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Origins:
    """A name for each input, which is a shared `prefix` followed by the input's own key.

    Names are written only when they are asked for, since a report needs few of a large set's.
    """

    prefix: str
    keys: np.ndarray

    @staticmethod
    def counted(count: int, prefix: str = "row ") -> "Origins":
        """Name the inputs by their places, counted from 0 as Python indexes them."""
        return Origins(prefix, np.arange(count))

    @staticmethod
    def named(names: Iterable[str]) -> "Origins":
        """Give each input a whole name of its own."""
        return Origins("", np.fromiter(names, object))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Tensor) -> "Origins":
        """Select inputs by index or by mask."""
        return Origins(self.prefix, self.keys[rows.cpu().numpy()])

    def name(self, row: int) -> str:
        """Write the name of one input."""
        return f"{self.prefix}{self.keys[row]}"

    def names(self) -> list[str]:
        """Write the names of all inputs."""
        return [f"{self.prefix}{key}" for key in self.keys.tolist()]

    def with_ids(self, column: str, ids: Iterable[object]) -> "Origins":
        """Add the value that each input has in a table's column of identifiers."""
        pairs = zip(self.keys.tolist(), map(without_location, ids), strict=True)
        return Origins(self.prefix, np.fromiter((f"{key} ({column} {one})" for key, one in pairs), object))


def without_location(name: object) -> str:
    """Write a name, but of an absolute path only the file and its folder, since reports get passed on."""
    text = str(name)
    if not (text.startswith(("/", "\\")) or text[1:3] in (":\\", ":/")):
        return text
    return "/".join(PureWindowsPath(text).parts[1:][-2:])  # It reads the paths of every system.
