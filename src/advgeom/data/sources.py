"""Finding the data set that a user names."""

import zipfile
import zlib
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from advgeom.core.errors import AdvgeomError
from advgeom.data.dataset import PARTS, Data
from advgeom.data.folders import read_folder
from advgeom.data.natural import gray
from advgeom.data.published import PUBLISHED

Source = str | PathLike[str] | Data | tuple[Any, Any, Any, Any]


def load(source: Source) -> Data:
    """A data set from its name, an `.npz` file, an image folder, or (x_train, y_train, x_test, y_test).

    The names are "mnist", "fashion-mnist" and "cifar10", which are downloaded on first use,
    "gray-cifar10", and "digits": 5,000 MNIST digits that come with the package.
    """
    if isinstance(source, Data):
        return source
    if isinstance(source, tuple | list) and len(source) == len(PARTS):
        return Data.from_arrays(*source)
    if isinstance(source, str) and source in PUBLISHED:
        return PUBLISHED[source].load(source)
    if isinstance(source, str) and source == "gray-cifar10":
        return gray(load("cifar10"))
    if isinstance(source, str | PathLike):
        path = Path(__file__).with_name("digits.npz") if source == "digits" else Path(source).expanduser()
        if path.is_dir():
            return read_folder(path)
        if path.is_file():
            return _read_npz(path)
    came = repr(str(source)) if isinstance(source, str | PathLike) else f"a {type(source).__name__}"
    raise AdvgeomError(
        f"The data is {came}, which is no file, folder or known name. Give an .npz file, an image folder, "
        f"or one of: digits, {', '.join(PUBLISHED)}, gray-cifar10."
    )


def _read_npz(path: Path) -> Data:
    expected = f"Save the arrays {', '.join(PARTS)} with numpy.savez."
    try:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
            names = file.files
            arrays = {name: file[name] for name in (*PARTS, "classes") if name in names}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise AdvgeomError(f"{path} is not an .npz file of plain arrays ({error}). {expected}") from error
    if missing := [name for name in PARTS if name not in arrays]:
        raise AdvgeomError(f"{path} lacks {', '.join(missing)}; it holds {names}. {expected}")
    classes = arrays["classes"].ravel().tolist() if "classes" in arrays else None
    return Data.from_arrays(*(arrays[name] for name in PARTS), name=path.stem, classes=classes)
