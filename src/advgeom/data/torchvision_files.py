"""Reading data sets as torchvision leaves them in its root folder."""

import gzip
import pickle
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from advgeom.core.errors import AdvgeomError

IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
CIFAR_BATCHES = (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch")
CIFAR_RECORD = 1 + 3 * 32 * 32  # The bytes of one label and one image.
# What the parsers raise on a file that is cut short or holds something else.
DAMAGE = (
    gzip.BadGzipFile,
    zlib.error,
    tarfile.TarError,
    pickle.UnpicklingError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
)
# All that a pickle needs to look up in order to build NumPy arrays.
ARRAY_PARTS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("_codecs", "encode"),
    *((f"numpy.{core}.multiarray", "_reconstruct") for core in ("core", "_core")),
    *((f"numpy.{core}.numeric", "_frombuffer") for core in ("core", "_core")),
}

Arrays = tuple[list[Any], list[str] | None]  # The four arrays, and the classes if the files name them.


def find(folder: Path) -> list[Path]:
    """List the folders that hold a data set's files, at or just below `folder`."""
    places = [folder, *(path for pattern in ("*/", "*/raw/") for path in sorted(folder.glob(pattern)))]
    return [place for place in places if holds_data(place)]


def holds_data(folder: Path) -> bool:
    """Tell whether all files of a known data set lie in `folder` itself."""
    return _reader(folder) is not None


def read(folder: Path) -> Arrays:
    """Read the data set in a folder for which `holds_data` is true."""
    reader = _reader(folder)
    assert reader is not None
    return reader(folder)


def _reader(folder: Path) -> Callable[[Path], Arrays] | None:
    """Choose the reader for the files that lie in `folder` itself, if they are all there."""

    def holds(*names: str) -> bool:
        return all((folder / name).is_file() for name in names)

    if all(holds(name) or holds(name.removesuffix(".gz")) for name in IDX_FILES):
        return _read_idx
    if holds(*(f"{name}.bin" for name in CIFAR_BATCHES)):
        return _read_binary_cifar
    if holds(*CIFAR_BATCHES) or holds("train", "test", "meta"):
        return _read_pickled_cifar
    return _read_svhn if holds("train_32x32.mat", "test_32x32.mat") else None


def cifar_parts(batches: list[bytes]) -> list[np.ndarray]:
    """Give the four arrays of CIFAR-10, from the content of its six binary files."""
    records = np.stack([np.frombuffer(batch, np.uint8) for batch in batches])
    splits = records[:-1].reshape(-1, CIFAR_RECORD), records[-1].reshape(-1, CIFAR_RECORD)
    return [part for rows in splits for part in (rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0])]


def parse_file(path: Path, parse: Callable[[Path], Any]) -> Any:
    """Call `parse` on a file, and name the file if it turns out to be damaged."""
    try:
        return parse(path)
    except DAMAGE as error:
        raise AdvgeomError(f"{path} is damaged ({error}). Delete it, and download it again.") from error


def _read_idx(folder: Path) -> Arrays:
    """Read MNIST's format, in which the fourth byte counts the axes, whose sizes follow it."""

    def parse(path: Path) -> np.ndarray:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape)

    packed = [folder / name for name in IDX_FILES]
    return [parse_file(path if path.is_file() else path.with_suffix(""), parse) for path in packed], None


def _read_binary_cifar(folder: Path) -> Arrays:
    batches = [(folder / f"{name}.bin").read_bytes() for name in CIFAR_BATCHES]
    return parse_file(folder, lambda _: cifar_parts(batches)), None


class _ArraysOnly(pickle.Unpickler):
    """An unpickler that builds plain containers and NumPy arrays, and refuses to look up anything else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module, name)


def _read_pickled_cifar(folder: Path) -> Arrays:
    def content(path: Path) -> dict[str, Any]:
        with path.open("rb") as file:
            return _ArraysOnly(file, encoding="latin1").load()

    def batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
        found = content(path)
        return found["data"].reshape(-1, 3, 32, 32), np.array(
            found["labels" if is_cifar10 else "fine_labels"]
        )

    is_cifar10 = (folder / CIFAR_BATCHES[0]).is_file()
    *train, test = (
        parse_file(folder / name, batch) for name in (CIFAR_BATCHES if is_cifar10 else ("train", "test"))
    )
    classes = (
        None if is_cifar10 else parse_file(folder / "meta", lambda path: content(path)["fine_label_names"])
    )
    return [*map(np.concatenate, zip(*train, strict=True)), *test], classes


def _read_svhn(folder: Path) -> Arrays:
    from scipy.io import loadmat

    def parse(path: Path) -> tuple[np.ndarray, np.ndarray]:
        found = loadmat(path)
        return found["X"].transpose(3, 2, 0, 1), found["y"] % 10  # The digit 0 is stored as 10.

    return [
        part for name in ("train", "test") for part in parse_file(folder / f"{name}_32x32.mat", parse)
    ], None
