"""The folder where finished runs leave their work for later ones, if the user has asked for that."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from advgeom.core.errors import AdvgeomError

# The size limit unless ADVGEOM_CACHE_GB sets one. It is little beside a disk, and holds many audits.
DEFAULT_BYTES = 8 * 10**9


def work_files(folder: Path) -> list[Path]:
    """List the chunks and activation files in a folder. Their names are hashes, unlike a user's files."""
    return list(folder.glob("[0-9a-f]" * 64 + ".*"))


@dataclass(frozen=True)
class Cache:
    """A folder of work files with a size limit. Any of them may be deleted at any time."""

    folder: Path
    max_bytes: int

    @staticmethod
    def from_environment() -> "Cache | None":
        """Open the cache that ADVGEOM_CACHE names, or return None if it is off or cannot be written.

        The work holds the user's inputs, so it goes into a subfolder that only the user can read.

        Raises
        ------
        AdvgeomError
            If ADVGEOM_CACHE_GB is not a number.
        """
        place = os.environ.get("ADVGEOM_CACHE")
        max_bytes = _max_bytes() if place else 0
        if not place or max_bytes <= 0:
            return None
        folder = Path(place, "advgeom-work").expanduser().absolute()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)  # This fails on a folder that belongs to somebody else.
        except OSError:
            return None
        return Cache(folder, max_bytes)

    def take(self, files: Iterable[Path]) -> None:
        """Move files into the cache as far as the disk allows, and then keep to the size limit."""
        for file in files:
            with suppress(OSError):
                shutil.move(file, self.folder / file.name)
        self.trim()

    def trim(self, reserve: int = 0) -> None:
        """Delete what was used longest ago until `reserve` more bytes fit. Other runs may do so meanwhile."""
        stats = {}
        for file in work_files(self.folder):
            with suppress(OSError):
                stats[file] = file.stat()
        total = reserve
        for file in sorted(stats, key=lambda file: stats[file].st_mtime, reverse=True):
            total += stats[file].st_size
            if total > self.max_bytes:
                with suppress(OSError):
                    file.unlink()


def _max_bytes() -> int:
    text = os.environ.get("ADVGEOM_CACHE_GB")
    try:
        return int(float(text) * 1e9) if text else DEFAULT_BYTES
    except (ValueError, OverflowError) as error:
        raise AdvgeomError(f"ADVGEOM_CACHE_GB is {text!r}. Set it to a number, or to 0 for none.") from error
