"""Holding a folder and saving work there, so that a run that is killed can go on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from advgeom.core.storage import PathLike, remove_partial_files
from advgeom.runtime.cache import Cache
from advgeom.runtime.chunks import ChunkStore
from advgeom.runtime.lock import locked
from advgeom.runtime.runner import Runner
from advgeom.runtime.workers import by_leader

WORK = ".work"
# This file in the work folder says that the results are not all written yet.
WRITING = ".writing"


@contextmanager
def resumable(folder: PathLike) -> Iterator[None]:
    """Save the work inside the block as it goes, so that the same calls can resume it after a kill.

    Each chunk is written to `folder/.work` when it ends. A later call takes it only if the model's
    weights and source, the data and the settings are the same, and the model still gives the saved outputs.
    When the block ends without an error the work is deleted, or moved to the folder that the environment
    variable ADVGEOM_CACHE names.

    Parameters
    ----------
    folder
        The folder to hold. It is created if need be, and removed again if nothing else was put there.

    Raises
    ------
    AdvgeomError
        If another run holds the folder, or it cannot be written.

    Examples
    --------
    >>> import tempfile, torch
    >>> import advgeom as ag
    >>> model, x, y = torch.nn.Linear(4, 3), torch.rand(5, 4), torch.zeros(5, dtype=torch.long)
    >>> with tempfile.TemporaryDirectory() as folder, ag.resumable(folder):
    ...     adv = ag.attack(model, x, y, ag.attacks.PGD(0.1, steps=2))
    >>> adv.examples.shape
    torch.Size([5, 4])
    """
    work = Path(folder, WORK).absolute()
    with ExitStack() as stack:
        by_leader(lambda: stack.enter_context(_held(Path(folder), work)))
        store = ChunkStore(work, Cache.from_environment())
        with Runner(store, Runner.current().team).as_current():
            yield
        by_leader(lambda: _finish(store))


@contextmanager
def _held(folder: Path, work: Path) -> Iterator[None]:
    """Lock the folder, and clear away what a killed run left half written."""
    interrupted = work.is_dir()
    with locked(work / "lock", folder):
        if interrupted:
            remove_partial_files(folder, depth=2)  # The deepest files of a run are png/NORM/NAME.png.
        yield


def _finish(store: ChunkStore) -> None:
    store.finish()
    (store.folder / WRITING).unlink(missing_ok=True)
