"""Downloading MNIST, Fashion-MNIST and CIFAR-10 to the data folder, in their publishers' formats."""

import gzip
import io
import os
import tarfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pooch

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.data import torchvision_files
from advgeom.data.dataset import Data
from advgeom.data.torchvision_files import IDX_FILES

CIFAR_FOLDERS = ("cifar-10-batches-bin", "cifar-10-batches-py")


def home() -> Path:
    """Give the folder in which downloaded data sets are stored.

    Returns
    -------
    Path
        The environment variable `ADVGEOM_DATA`, or else `advgeom` in the user's cache folder.
    """
    return Path(os.environ.get("ADVGEOM_DATA") or pooch.os_cache("advgeom")).expanduser()


@dataclass(frozen=True, kw_only=True)
class Published:
    """Where a data set's files come from, and how they are read."""

    address: str
    folder: str  # Within the data folder, as torchvision lays it out.
    checksums: dict[str, str]
    classes: tuple[str, ...]
    read: Callable[["Published"], list[np.ndarray]]

    @property
    def folder_names(self) -> tuple[str, ...]:
        """The names that torchvision and the publishers give this data set's folder."""
        return Path(self.folder).parts[:1] or CIFAR_FOLDERS

    def load(self, name: str) -> Data:
        """Read the data set, after downloading any file that is missing."""
        return Data.from_arrays(*self.read(self), name=name, classes=self.classes)

    def fetch(self, file: str) -> Path:
        """Give the path of one file, after downloading it and checking its checksum if it is missing.

        A file that is there already may have been compressed again, as Debian's are, and so have another
        checksum. It is checked only by gzip, as it is read.
        """
        folder = home() / self.folder
        url = self.address + file
        if (folder / file).is_file():
            return folder / file
        try:
            with _ProgressBar(f"Downloading {file}") as bar:
                download = pooch.HTTPDownloader(progressbar=bar, chunk_size=1 << 16, timeout=30)
                return Path(pooch.retrieve(url, self.checksums[file], file, folder, downloader=download))
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise AdvgeomError(
                f"Could not download {url} ({cause}). Try again, or put that file in {folder}. "
                "ADVGEOM_DATA names the data folder."
            ) from error


class _ProgressBar(ExitStack):
    """A progress bar with the part of tqdm's interface that pooch calls."""

    def __init__(self, description: str) -> None:
        super().__init__()
        self.description = description
        self.total = 0
        self.advance: Callable[[float], None] | None = None

    def update(self, amount: int) -> None:
        if self.advance is None:
            self.advance = self.enter_context(progress(self.description, self.total or None))
        self.advance(amount)

    def reset(self) -> None:
        """Do nothing. pooch calls this to refill the bar at the end, when ours vanishes instead."""


def _read_idx(source: Published) -> list[np.ndarray]:
    folder = home() / source.folder
    if not torchvision_files.holds_data(folder):
        for file in IDX_FILES:
            source.fetch(file)
    return torchvision_files.read(folder)[0]


def _read_cifar(source: Published) -> list[np.ndarray]:
    """Read the unpacked batches if they are there, and otherwise the archive, without unpacking it."""

    def unpack(path: Path) -> list[np.ndarray]:
        with tarfile.open(fileobj=io.BytesIO(gzip.decompress(path.read_bytes()))) as archive:
            raw = {Path(m.name).name: file.read() for m in archive if (file := archive.extractfile(m))}
        return torchvision_files.cifar_parts([raw[f"{name}.bin"] for name in torchvision_files.CIFAR_BATCHES])

    for name in CIFAR_FOLDERS:
        if torchvision_files.holds_data(home() / name):
            return torchvision_files.read(home() / name)[0]
    return torchvision_files.parse_file(source.fetch(*source.checksums), unpack)


def _md5(*digests: str) -> dict[str, str]:
    return {file: f"md5:{digest}" for file, digest in zip(IDX_FILES, digests, strict=True)}


PUBLISHED = {
    "mnist": Published(
        address="https://ossci-datasets.s3.amazonaws.com/mnist/",
        folder="MNIST/raw",
        checksums=_md5(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        classes=tuple("0123456789"),
        read=_read_idx,
    ),
    "fashion-mnist": Published(
        address="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        folder="FashionMNIST/raw",
        checksums=_md5(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        classes=(
            "T-shirt",
            "trouser",
            "pullover",
            "dress",
            "coat",
            "sandal",
            "shirt",
            "sneaker",
            "bag",
            "boot",
        ),
        read=_read_idx,
    ),
    "cifar10": Published(
        address="https://www.cs.toronto.edu/~kriz/",
        folder="",
        checksums={
            "cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
        },
        classes=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
        read=_read_cifar,
    ),
}
