"""The folder that a run writes: its results, its summary, its rows and its report."""

import csv
import io
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.results import Result
from advgeom.core.storage import PathLike, read_tensors, write_atomically
from advgeom.runtime.resuming import WORK, WRITING, resumable
from advgeom.runtime.workers import by_leader

RESULTS = "results.safetensors"
SUMMARY = "summary.json"
ROWS = "samples.csv"
REPORT = "report.html"
FILES = (RESULTS, SUMMARY, ROWS, REPORT)
# A spreadsheet reads a cell that starts like this as a formula, unless the whole cell is a number.
FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")

P = ParamSpec("P")
R = TypeVar("R")


def finished(out: PathLike) -> bool:
    """Tell whether the folder holds a run's files, and that run was not stopped while writing them."""
    return any(Path(out, name).exists() for name in FILES) and not Path(out, WORK, WRITING).exists()


@contextmanager
def running(out: PathLike | None, overwrite: bool) -> Iterator[None]:
    """Hold the folder for a whole run, and save the run's work there so that it can resume.

    Parameters
    ----------
    out
        The output folder. With None, the block runs as it is.
    overwrite
        Whether the folder may hold a finished run already.

    Raises
    ------
    AdvgeomError
        If the folder is in use, cannot be written, or holds a finished run and `overwrite` is false.
    """
    if out is None:
        yield
        return
    with resumable(out):
        by_leader(lambda: claim(out, overwrite))
        yield


def resumes(workflow: Callable[P, R]) -> Callable[P, R]:
    """Make a workflow run inside `running`, with the values of its keywords `out` and `overwrite`."""

    @wraps(workflow)
    def run(*arguments: P.args, **options: P.kwargs) -> R:
        given: dict[str, Any] = options
        with running(given.get("out"), given.get("overwrite", False)):
            return workflow(*arguments, **options)

    return run


def claim_others(out: PathLike, overwrite: bool, names: Sequence[str]) -> None:
    """Inside `running`, refuse to replace a result's further files, unless a stopped run wrote them."""
    by_leader(lambda: claim(out, overwrite or Path(out, WORK, WRITING).exists(), *names))


def claim(out: PathLike, overwrite: bool, *other_files: str) -> None:
    """Make sure, before any long work, that the results can be written and replace nothing by accident.

    Parameters
    ----------
    out
        The output folder, which need not exist.
    overwrite
        Whether existing files may be replaced.
    *other_files
        The names of files that the run writes besides the usual four.

    Raises
    ------
    AdvgeomError
        If the folder cannot be written, or holds one of the files and `overwrite` is false.
    """
    names = (*FILES, *other_files) if finished(out) else other_files
    taken = [name for name in names if Path(out, name).exists()]
    if taken and not overwrite:
        if RESULTS in taken:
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
    """Write a result's files, each atomically. The results go first, as the others follow from them."""
    with progress("Writing the report", None):
        by_leader(lambda: _write(out, result))


def _write(out: PathLike, result: Result) -> None:
    if Path(out, WORK).is_dir():
        Path(out, WORK, WRITING).touch()
    result.save(Path(out, RESULTS))
    others = result.files()
    for name in (SUMMARY, ROWS, REPORT, *others):  # An earlier run's must never stand beside these results.
        Path(out, name).unlink(missing_ok=True)
    write_atomically(Path(out, SUMMARY), json.dumps(_strict(result.summary()), indent=2) + "\n")
    write_atomically(Path(out, ROWS), csv_text(result.rows()))
    for name, text in others.items():
        write_atomically(Path(out, name), text)
    write_atomically(Path(out, REPORT), result.page())


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Format records as CSV that a spreadsheet can open without running any of it.

    Class names come from the user's data. Text that would be read as a formula gets an apostrophe in front.

    Parameters
    ----------
    rows
        One mapping from column names to values for each line. A missing value gives an empty cell.

    Returns
    -------
    str
        A header and the lines, or nothing if there are no rows.

    Examples
    --------
    >>> csv_text([{"class": "=1+1", "margin": -2}]).split()
    ['class,margin', "'=1+1,-2"]
    """
    if not rows:
        return ""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, str) and FORMULA_START.match(value) and not NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _strict(value: Any) -> Any:
    """Convert a value to strict JSON, in which NaN and infinity become null and tensors become lists."""
    match value:
        case dict():
            return {key: _strict(item) for key, item in value.items()}
        case list() | tuple():
            return [_strict(item) for item in value]
        case float() if not math.isfinite(value):
            return None
    return _strict(value.tolist()) if hasattr(value, "tolist") else value
