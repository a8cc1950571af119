"""The folder that a run writes: its results, its summary, its rows and its report."""

import csv
import io
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.results import Result
from advgeom.core.storage import PARTIAL, PathLike, read_tensors, write_atomically
from advgeom.runtime.journal import WORK, WRITING, resumable
from advgeom.runtime.workers import by_leader

FILES = RESULTS, SUMMARY, ROWS, REPORT = "results.safetensors", "summary.json", "samples.csv", "report.html"
P = ParamSpec("P")
R = TypeVar("R")


def finished(out: PathLike) -> bool:
    """Whether the folder holds a run's files, and that run was not stopped while writing them."""
    return any(Path(out, name).exists() for name in FILES) and not Path(out, WORK, WRITING).exists()


@contextmanager
def running(out: PathLike | None, overwrite: bool) -> Iterator[None]:
    """Around a whole run: holds the folder, and saves the work there until `write` has ended."""
    if out is None:
        yield
        return
    with resumable(out):
        by_leader(lambda: claim(out, overwrite))
        yield


def resumes(workflow: Callable[P, R]) -> Callable[P, R]:
    """Run a workflow within `running`, for its keywords `out` and `overwrite`."""

    @wraps(workflow)
    def run(*arguments: P.args, **options: P.kwargs) -> R:
        given: dict[str, Any] = options
        with running(given.get("out"), given.get("overwrite", False)):
            return workflow(*arguments, **options)

    return run


def claim(out: PathLike, overwrite: bool, *more: str) -> None:
    """Before any long work: refuse a folder that holds another run, or that cannot be written."""
    names = (*FILES, *more) if finished(out) else more
    if not overwrite and (taken := [name for name in names if Path(out, name).exists()]):
        if taken[0] == RESULTS:
            try:
                read_tensors(Path(out, RESULTS))
            except AdvgeomError as error:
                raise AdvgeomError(f"{error} To replace it, pass --overwrite.") from error
        raise AdvgeomError(f"{out} already holds {taken[0]}. Choose another --out, or pass --overwrite.")
    nearest = next(path for path in (Path(out), *Path(out).absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise AdvgeomError(
            f"Cannot write into {nearest} ({error.strerror}). Choose another --out."
        ) from error


def write(out: PathLike, result: Result) -> None:
    """Write each file atomically, and the results first, because the others can be made from them."""
    with progress("Writing the report", None):
        by_leader(lambda: _write(out, result))


def _write(out: PathLike, result: Result) -> None:
    if (mark := Path(out, WORK, WRITING)).exists():
        for partial in Path(out).glob(PARTIAL.format("?" * 32)):
            partial.unlink()
    elif mark.parent.is_dir():
        mark.touch()
    result.save(Path(out, RESULTS))
    for name in (SUMMARY, ROWS, REPORT):  # never leave an earlier run's page beside these results
        Path(out, name).unlink(missing_ok=True)
    write_atomically(Path(out, SUMMARY), json.dumps(_strict(result.summary()), indent=2) + "\n")
    rows, table = result.rows(), io.StringIO()
    writer = csv.DictWriter(table, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(Path(out, ROWS), table.getvalue())
    write_atomically(Path(out, REPORT), result.page())


def _strict(value: Any) -> Any:
    """Plain JSON has no NaN, infinity or tensors: the first two become null, and tensors lists."""
    match value:
        case dict():
            return {key: _strict(item) for key, item in value.items()}
        case list() | tuple():
            return [_strict(item) for item in value]
        case float() if not math.isfinite(value):
            return None
    return _strict(value.tolist()) if hasattr(value, "tolist") else value
