"""Where finished runs leave their work for later ones. Any of it may be deleted at any time."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from advgeom.core.errors import AdvgeomError

GIGABYTES = 8
PATTERN = "[0-9a-f]" * 64 + ".*"


def room() -> int:
    """The bytes that the cache may hold; 0 turns it off."""
    text = os.environ.get("ADVGEOM_CACHE_GB") or GIGABYTES
    try:
        return max(0, int(float(text) * 1e9))
    except (ValueError, OverflowError) as error:
        raise AdvgeomError(f"ADVGEOM_CACHE_GB is {text!r}. Set it to a number, or to 0 for none.") from error


def home() -> Path | None:
    """A private folder of our own, as the work holds users' inputs. None if it is off or not writable."""
    place = os.environ.get("ADVGEOM_CACHE") or platformdirs.user_cache_path("advgeom")
    with suppress(OSError):
        if room():
            (folder := Path(place, "advgeom-work").expanduser()).mkdir(0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)  # fails on a folder that is somebody else's
            return folder if os.access(folder, os.W_OK) else None
    return None


def retire(files: Iterable[Path]) -> None:
    """Move files into the cache, or else delete them. What was used longest ago then makes room."""
    folder = home()
    for file in files:
        with suppress(OSError):
            if folder:
                shutil.move(file, folder / file.name)
        file.unlink(missing_ok=True)
    if folder:
        trim(folder, room())


def trim(folder: Path, size: int) -> None:
    """Keep the most recently used files, up to `size` bytes. Other runs may be doing the same."""
    found = {}
    for file in folder.glob(PATTERN):
        with suppress(OSError):
            found[file] = file.stat()
    for file in sorted(found, key=lambda file: -found[file].st_mtime):
        if (size := size - found[file].st_size) < 0:
            with suppress(OSError):
                file.unlink()
