"""A folder of images with one subfolder per class."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import Inputs, Rows
from advgeom.data.dataset import TEST_EVERY, TEST_NAMES, TRAIN_NAMES, Data, number, split
from advgeom.models.preprocessing import Framing

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
HEADERS = 100_000  # of a larger folder, only this many evenly spread images decide the size
MAX_IMAGE_VALUES = 1 << 24

Labelled = list[tuple[Path, str]]


def read_folder(
    folder: Path, shape: Sequence[int] | None = None, framing: Framing | None = None
) -> Data[Inputs]:
    """List `train/CLASS/` and `test/CLASS/`, or `CLASS/` with every fifth image held out for testing.

    Classes are numbered in the order of their sorted names, unless all names are plain numbers, which they
    then keep. Images are read when they are indexed, and brought to `shape` by `framing`, or else by scaling
    and cropping. The default shape has the commonest size, and is gray only if all images are.
    """
    train, test = _split(folder)
    files = [file for file, _ in train + test]
    if shape is None:
        sizes, colours = zip(*map(describe_image, files[:: math.ceil(len(files) / HEADERS)]), strict=True)
        shape = 3 if any(colours) else 1, *Counter(sizes).most_common(1)[0][0][::-1]
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise AdvgeomError(
            f"Images cannot have shape {tuple(shape)}. Give 1 or 3 channels, height and width."
        )
    channels, height, width = shape
    if channels * height * width > MAX_IMAGE_VALUES:
        raise AdvgeomError(
            f"Images of {width}x{height} pixels are over the limit of {MAX_IMAGE_VALUES:,} values each. "
            "Give the size that the model takes, such as --shape 3,224,224."
        )

    def read(rows: list[int]) -> Tensor:
        x = np.empty((len(rows), channels, height, width), np.float32)

        def fill(places: range) -> None:
            for i in places:
                x[i] = read_image(files[rows[i]], (width, height), gray=channels == 1, framing=framing)

        with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
            list(pool.map(fill, [range(start, len(rows), threads) for start in range(threads)]))
        return torch.from_numpy(x)

    x = Rows(read, torch.arange(len(files)), torch.empty(0, *shape, dtype=torch.float32))
    y, naming = number([label for _, label in train + test])
    parts = split(x, y, torch.arange(len(y)) >= len(train))
    return replace(Data.from_arrays(*parts, name=folder.resolve().name), **naming)


def _split(folder: Path) -> tuple[Labelled, Labelled]:
    inside = {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_dir()}
    train, test = (
        next((inside[n] for n in names if n in inside), None) for names in (TRAIN_NAMES, TEST_NAMES)
    )
    if train and test:
        return _list(train), _list(test)
    files = _list(folder)
    nested = {label for file, label in files if file.parent != folder / label}
    if len(nested) == len({label for _, label in files}) == 1:
        return _split(folder / nested.pop())
    if splits := sorted(
        name
        for name in nested
        if re.search(r"(?i)(?<![a-z])(train|test|val)(ing|id|idation)?(?![a-z])", name)
    ):
        raise AdvgeomError(
            f"{folder / splits[0]} looks like a split with classes inside, not like a class. "
            "Name the splits train and test, or give the folder that holds the classes."
        )
    return [entry for i, entry in enumerate(files) if i % TEST_EVERY], files[::TEST_EVERY]


def _list(folder: Path) -> Labelled:
    found = ((file, file.parts[len(folder.parts) :]) for file in sorted(folder.glob("*/**/*")))
    files = [
        (file, parts[0])
        for file, parts in found
        if file.suffix.lower() in SUFFIXES and not any(part.startswith(".") for part in parts)
    ]
    if not files:
        raise AdvgeomError(f"{folder} has no images in subfolders. Put each class's images in a subfolder.")
    return files


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise AdvgeomError(
            f"{file} cannot be read as an image ({error}). Replace it or remove it."
        ) from error


def describe_image(file: Path) -> tuple[tuple[int, int], bool]:
    """The upright size, and whether there is colour, from the header alone."""
    with _opened(file) as image:
        sideways = image.getexif().get(0x0112, 1) in (5, 6, 7, 8)
        return image.size[::-1] if sideways else image.size, Image.getmodebase(image.mode) != "L"


def read_image(
    file: Path, size: tuple[int, int], *, gray: bool = False, framing: Framing | None = None
) -> np.ndarray:
    """(1 or 3, height, width) in [0, 1]. An image that has the size already is left as it is."""
    with _opened(file) as stored:
        image = ImageOps.exif_transpose(stored)
        white = {"I": 65535, "F": 1}.get(image.mode[0], 255)  # a conversion to RGB would clip the first two
        image = image.convert("F" if white != 255 else "L" if gray else "RGB")
    if image.mode == "F" and not np.array_equal(np.clip(values := np.asarray(image), 0, white), values):
        raise AdvgeomError(f"{file} has values outside 0 to {white}. Scale them, or save the data as .npz.")
    if image.size != size and framing is not None:
        if image.mode == "F":
            image, white = Image.fromarray((np.asarray(image) * (255 / white)).round().astype(np.uint8)), 255
        image = framing(image)
    if image.size != size:
        image = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1) / white
