"""Finding the data set that a user names."""

import math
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

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.rows import Inputs, Rows, blocks
from advgeom.core.validation import as_features, as_labels
from advgeom.data import tables, torchvision_files
from advgeom.data.dataset import PARTS, Data, require_memory, split
from advgeom.data.folders import read_folder
from advgeom.data.natural import gray
from advgeom.data.objects import is_pair, labelled
from advgeom.data.published import PUBLISHED
from advgeom.models.preprocessing import Framing

Source = str | PathLike[str] | Data | Dataset | Iterable[Any]
RESIDENT_VALUES = 1 << 26  # 256 MB: a smaller image folder is decoded once, and not in every pass


def load(source: Source, *, shape: Sequence[int] | None = None, label: str | None = None) -> Data[Tensor]:
    """A data set in memory, from its name, a file or folder, or Python objects.

    The names are "mnist", "fashion-mnist" and "cifar10", which are downloaded on first use,
    "gray-cifar10", and "digits": 5,000 MNIST digits that come with the package.
    A path is an `.npz` file, a CSV table, an image folder or torchvision's data folder.
    Objects are (x_train, y_train, x_test, y_test), (train, test), or one set, of which every fifth
    input is then for testing. A set is (x, y), a `Dataset`, a `DataLoader` or any iterable of batches.

    shape: (channels, height, width) of a folder's images. label: a table's column of classes.
    """
    return _resident(stream(source, shape=shape, label=label))


def stream(
    source: Source,
    *,
    shape: Sequence[int] | None = None,
    label: str | None = None,
    framing: Framing | None = None,
) -> Data[Inputs]:
    """As `load`, but large image folders, data sets and memory-mapped arrays stay on disk, as `Rows`."""
    if isinstance(source, Data):
        return source
    if not isinstance(source, str | PathLike):
        return _from_objects(source)
    if isinstance(source, str) and source in PUBLISHED:
        return PUBLISHED[source].load(source)
    if source == "gray-cifar10":
        return gray(load("cifar10"))
    path = Path(__file__).with_name("digits.npz") if source == "digits" else Path(source).expanduser()
    if path.is_file():
        is_table = path.suffix.lower() in tables.SUFFIXES
        return tables.read_tables([path], path.stem, label) if is_table else _read_npz(path)
    if not path.is_dir():
        raise AdvgeomError(
            f"The data is {str(source)!r}, which is no file, folder or known name. Give an .npz file, a CSV "
            f"table, an image folder, or one of: digits, {', '.join(PUBLISHED)}, gray-cifar10."
        )
    if files := tables.table_files(path):
        return tables.read_tables(files, path.resolve().name, label)
    if places := torchvision_files.find(path):
        return _read_download(places)
    data = read_folder(path, shape, framing)
    return _resident(data) if _values(data) <= RESIDENT_VALUES else data


def _from_objects(source: Any) -> Data:
    listed = isinstance(source, tuple | list)
    if listed and len(source) == len(PARTS) and not all(map(is_pair, source)):
        source = source[:2], source[2:]
    elif not listed or len(source) != 2 or is_pair(source):
        return _named(split(*_labelled(source, "data")), source)
    train, test = source
    return _named((*_labelled(train, "train"), *_labelled(test, "test")), test)


def _labelled(value: Any, name: str) -> tuple[Inputs, Tensor]:
    if is_pair(value) and not isinstance(value[0], np.memmap | Rows):
        x = as_features(value[0], f"x_{name}")
        return x, as_labels(value[1], len(x), name=f"y_{name}")
    return labelled(value, name)


def _named(parts: Any, source: Any) -> Data:
    """With the names that torchvision's data sets carry, also inside a loader or a subset."""
    while hasattr(source, "dataset"):
        source = source.dataset
    names = getattr(source, "classes", None)
    if not isinstance(names, list | tuple) or getattr(source, "target_transform", None):
        return Data.from_arrays(*parts)
    by_folder = hasattr(source, "find_classes") and list(names) == sorted(names)  # an ImageFolder
    return replace(Data.from_arrays(*parts, classes=names), numbered=not by_folder)


def _values(data: Data) -> int:
    return sum(x.shape.numel() for x in (data.x_train, data.x_test) if isinstance(x, Rows))


def _resident(data: Data) -> Data:
    require_memory(_values(data), data.name, "Use fewer images, or scale them to the model's input size.")

    def whole(x: Inputs) -> Tensor:
        if isinstance(x, Tensor):
            return x
        values, start = torch.empty(x.shape, dtype=x.dtype), 0
        with progress("Reading inputs", len(x)) as advance:
            for block in blocks(x):
                values[start : start + len(block)] = block
                start += len(block)
                advance(len(block))
        return values

    return replace(data, x_train=whole(data.x_train), x_test=whole(data.x_test)) if _values(data) else data


def _read_download(places: list[Path]) -> Data:
    if len(places) > 1:
        raise AdvgeomError(f"There are several data sets: {', '.join(map(str, places))}. Name one of them.")
    place = places[0].resolve()
    name = place.parent.name if place.name == "raw" else place.name
    known = next((key for key, one in PUBLISHED.items() if name in one.folder_names), None)
    parts, classes = torchvision_files.read(place)
    return Data.from_arrays(
        *parts, name=known or name, classes=PUBLISHED[known].classes if known else classes
    )


def _read_npz(path: Path) -> Data:
    expected = f"Save the arrays {', '.join(PARTS)} with numpy.savez."
    try:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
            names = file.files
            values = sum(_size(file.zip, name) for name in PARTS if name in names)
            require_memory(values, str(path), "Use fewer inputs, an image folder or a Dataset.")
            arrays = {name: file[name] for name in (*PARTS, "classes") if name in names}
    except AdvgeomError:
        raise
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise AdvgeomError(f"{path} is not an .npz file of plain arrays ({error}). {expected}") from error
    if missing := [name for name in PARTS if name not in arrays]:
        raise AdvgeomError(f"{path} lacks {', '.join(missing)}; it holds {names}. {expected}")
    classes = arrays["classes"].ravel().tolist() if "classes" in arrays else None
    return Data.from_arrays(*(arrays[name] for name in PARTS), name=path.stem, classes=classes)


def _size(archive: Any, name: str) -> int:
    """How many values an array has, from its header alone."""
    with archive.open(f"{name}.npy") as member:
        old = np.lib.format.read_magic(member) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        return math.prod(header(member)[0])
