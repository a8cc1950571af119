"""Finding and reading the data set that a user names."""

import math
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from advgeom.core.errors import AdvgeomError, AdvgeomWarning
from advgeom.core.prepared import Framing
from advgeom.core.progress import progress
from advgeom.core.rows import Inputs, Rows, blocks
from advgeom.data import tables, torchvision_files
from advgeom.data.arrays import require_memory
from advgeom.data.dataset import PARTS, Data, guess_pixel_scale
from advgeom.data.folders import read_folder
from advgeom.data.natural import gray
from advgeom.data.objects import read_objects
from advgeom.data.published import PUBLISHED
from advgeom.data.roles import Reading
from advgeom.data.table_models import match_table

Source = str | PathLike[str] | Data | Dataset | Iterable[Any]
RESIDENT_VALUES = 1 << 26  # An image folder of up to 256 MB is decoded once, and not in every pass.


def load(source: Source, *, shape: Sequence[int] | None = None, label: str | None = None) -> Data[Tensor]:
    """Read a labelled data set into memory.

    Parameters
    ----------
    source
        A name: "mnist", "fashion-mnist" or "cifar10", which are downloaded on first use,
        "gray-cifar10", or "digits", which is 5,000 MNIST digits that come with the package.
        Or a path: an `.npz` file, a CSV or Parquet table, an image folder or torchvision's data folder.
        Or objects: (x_train, y_train, x_test, y_test), (train, test), or one set, of which every
        fifth input is then for testing. A set is (x, y), a `Dataset`, a `DataLoader`, any iterable of
        batches, or a DataFrame. That holds its labels, or comes as (frame, labels or their column's name).
    shape
        The (channels, height, width) to which a folder's images are scaled and cropped. The default
        is their commonest size.
    label
        The name of a table's column of classes. By default it is recognised by its name, or is the
        last column.

    Returns
    -------
    Data
        The data set. Its `notes` name every guess that was made in reading it.

    Raises
    ------
    AdvgeomError
        If the source is missing, damaged or ambiguous, or has more than 2³¹ values.

    Examples
    --------
    >>> load("digits")
    Data('digits', train=4000, test=1000, shape=(1, 28, 28), classes=10)
    """
    return _in_memory(stream(source, shape=shape, label=label))


def load_for_training(source: Source) -> Data[Tensor]:
    """Read a data set as `load` does, and settle the scale of flat uint8 inputs without a model.

    They are divided by 255 if they reach 255, with a warning, since training has no report for notes.
    """
    stored, _ = match_table(load(source))
    data = guess_pixel_scale(stored)
    if data is not stored:
        warnings.warn(
            f"{data.notes[-1]} Floating-point inputs keep their values.", AdvgeomWarning, stacklevel=3
        )
    return data


def stream(
    source: Source,
    *,
    shape: Sequence[int] | None = None,
    label: str | None = None,
    framing: Framing | None = None,
) -> Data[Inputs]:
    """Open a labelled data set as `load` does, but leave large inputs on disk.

    Parameters
    ----------
    source, shape, label
        As for `load`.
    framing
        A function that scales and crops a folder's Pillow images as in the model's training. It is
        applied to those that do not have the size of `shape` already.

    Returns
    -------
    Data
        The data set. The inputs of a large image folder, a `Dataset`, a `DataLoader` or a
        memory-mapped array are `Rows`, which are read when they are indexed.

    Raises
    ------
    AdvgeomError
        If the source is missing, damaged or ambiguous.
    """
    return read_source(source, shape, Reading(label), framing)


def read_source(
    source: Source, shape: Sequence[int] | None, reading: Reading, framing: Framing | None
) -> Data:
    """Open a data set as `stream` does, with what its models say about how to read a table."""
    if isinstance(source, Data):
        return source
    if not isinstance(source, str | PathLike):
        frames = tables.frame_sets(source)
        return tables.read_frames(frames, reading) if frames else read_objects(source, reading)
    if source in ("digits", "gray-cifar10", *PUBLISHED):
        return _read_named(str(source))
    path = Path(source).expanduser()
    if path.is_dir():
        return _read_directory(path, shape, reading, framing)
    if not path.is_file():
        raise AdvgeomError(
            f"The data is {str(source)!r}, which is no file, folder or known name. Give an .npz file, a CSV "
            f"or Parquet table, an image folder, or one of: digits, {', '.join(PUBLISHED)}, gray-cifar10."
        )
    if path.suffix.lower() in tables.SUFFIXES:
        return tables.read_tables([path], path.stem, reading)
    return _read_npz(path, reading)


def _read_named(name: str) -> Data:
    """Read a data set that is known by name. Its format is known too, so it has no notes."""
    if name == "gray-cifar10":
        return replace(gray(load("cifar10")), published=True)
    data = (
        PUBLISHED[name].load(name)
        if name in PUBLISHED
        else _read_npz(Path(__file__).with_name("digits.npz"), Reading())
    )
    return replace(data, notes=(), published=True)


def _read_directory(
    path: Path, shape: Sequence[int] | None, reading: Reading, framing: Framing | None
) -> Data:
    if files := tables.table_files(path):
        return tables.read_tables(files, path.resolve().name, reading)
    if places := torchvision_files.find(path):
        return _read_torchvision(places)
    data = read_folder(path, shape, framing)
    return _in_memory(data) if _values_on_disk(data) <= RESIDENT_VALUES else data


def _values_on_disk(data: Data) -> int:
    return sum(x.shape.numel() for x in (data.x_train, data.x_test) if isinstance(x, Rows))


def _in_memory(data: Data) -> Data:
    values = _values_on_disk(data)
    if not values:
        return data
    require_memory(values, data.name, "Use fewer images, or scale them to the model's input size.")
    return replace(data, x_train=_read_whole(data.x_train), x_test=_read_whole(data.x_test))


def _read_whole(x: Inputs) -> Tensor:
    if isinstance(x, Tensor):
        return x
    values = torch.empty(x.shape, dtype=x.dtype)
    start = 0
    with progress("Reading inputs", len(x)) as advance:
        for block in blocks(x):
            values[start : start + len(block)] = block
            start += len(block)
            advance(len(block))
    return values


def _read_torchvision(places: list[Path]) -> Data:
    if len(places) > 1:
        raise AdvgeomError(f"There are several data sets: {', '.join(map(str, places))}. Name one of them.")
    place = places[0].resolve()
    name = place.parent.name if place.name == "raw" else place.name
    known = next((key for key, one in PUBLISHED.items() if name in one.folder_names), None)
    parts, classes = torchvision_files.read(place)
    return Data.from_arrays(
        *parts, name=known or name, classes=PUBLISHED[known].classes if known else classes
    )


def _read_npz(path: Path, reading: Reading) -> Data:
    cure = f"Save the arrays {', '.join(PARTS)} with numpy.savez."
    try:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
            names = file.files
            require_memory(sum(_stored_values(file.zip, name) for name in PARTS if name in names), str(path))
            arrays = {name: file[name] for name in (*PARTS, "classes") if name in names}
    except AdvgeomError:
        raise
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise AdvgeomError(f"{path} is not an .npz file of plain arrays ({error}). {cure}") from error
    if missing := [name for name in PARTS if name not in arrays]:
        raise AdvgeomError(f"{path} lacks {', '.join(missing)}; it holds {names}. {cure}")
    classes = arrays["classes"].ravel().tolist() if "classes" in arrays else None
    parts = [arrays[name] for name in PARTS]
    if classes is None or reading.multi_label:
        return replace(read_objects(parts, reading), name=path.stem)
    return Data.from_arrays(*parts, name=path.stem, classes=classes)


def _stored_values(archive: Any, name: str) -> int:
    """Count the values of an array in an `.npz` archive from its header alone."""
    with archive.open(f"{name}.npy") as member:
        is_version_1 = np.lib.format.read_magic(member) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        return math.prod(header(member)[0])
