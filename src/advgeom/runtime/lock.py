"""One run per folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from advgeom.core.errors import AdvgeomError


@contextmanager
def locked(path: Path, folder: Path) -> Iterator[None]:
    """Hold the lock file `path` of `folder`, which the system releases if the process dies.

    The file goes away afterwards, and so do the folders made for it if they are empty.
    """
    made = [path.parent, *takewhile(lambda parent: not parent.exists(), path.parent.parents)]
    lock = FileLock(path, timeout=0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        before = path.stat()
        lock.acquire()
        if not (path.exists() and os.path.samestat(before, path.stat())):  # its holder just removed it
            lock.release()
            raise Timeout(str(path))
    except Timeout:
        raise AdvgeomError(f"Another run is using {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise AdvgeomError(f"Cannot write into {folder} ({error.strerror}). Choose another --out.") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes the file on release
            path.unlink()
        lock.release()
        with suppress(OSError):
            for parent in made:
                parent.rmdir()
