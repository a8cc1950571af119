"""The lock that lets one run at a time use a folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from advgeom.core.errors import AdvgeomError


@contextmanager
def locked(path: Path, folder: Path) -> Iterator[None]:
    """Hold a lock for the length of the block. The system releases it if the process dies.

    Afterwards the lock file is deleted, and so are the folders that were made for it if they are empty.

    Parameters
    ----------
    path
        The lock file.
    folder
        The folder that it protects, which messages name.

    Raises
    ------
    AdvgeomError
        If another run holds the lock, or the file cannot be written.
    """
    new_folders = [path.parent, *takewhile(lambda parent: not parent.exists(), path.parent.parents)]
    try:
        lock = _acquire(path)
    except Timeout:
        raise AdvgeomError(f"Another run is using {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise AdvgeomError(f"Cannot write into {folder} ({error.strerror}). Choose another --out.") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows refuses this, and removes the file on release.
            path.unlink()
        lock.release()
        with suppress(OSError):
            for parent in new_folders:
                parent.rmdir()


def _acquire(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    before = path.stat()
    lock = FileLock(path, timeout=0)
    lock.acquire()
    # The last holder may have deleted the file meanwhile, and a lock on a deleted file keeps nobody out.
    if not (path.exists() and os.path.samestat(before, path.stat())):
        lock.release()
        raise Timeout(str(path))
    return lock
