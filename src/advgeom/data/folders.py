"""A folder of images with one subfolder per class."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.data.dataset import Data

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
TRAIN_FOLDERS, TEST_FOLDERS = ("train", "training"), ("test", "testing", "val", "valid", "validation")
TEST_EVERY = 5
MAX_VALUES = 1 << 31  # 8 GB as float32

Labelled = list[tuple[Path, str]]


def read_folder(folder: Path) -> Data:
    """Read `train/CLASS/` and `test/CLASS/`, or `CLASS/` with every fifth image held out for testing.

    Classes are numbered in the order of their sorted names, unless all names are plain numbers, which they
    then keep. Images are scaled and cropped to the commonest size, and are gray only if all of them are.
    """
    train, test = _split(folder)
    classes = sorted({label for _, label in train + test})
    index = {label: i for i, label in enumerate(classes)}
    if all(re.fullmatch(r"0|[1-9][0-9]{0,3}", label) for label in classes):
        index = {label: int(label) for label in classes}
        classes = [str(i) for i in range(max(index.values()) + 1)]
    files = [file for file, _ in train + test]
    sizes, colours = zip(*map(describe_image, files), strict=True)
    (width, height), channels = Counter(sizes).most_common(1)[0][0], 3 if any(colours) else 1
    if len(files) * channels * height * width > MAX_VALUES:
        raise AdvgeomError(
            f"{folder} has {len(files)} images of {width}x{height} pixels, which would take over "
            f"{MAX_VALUES >> 28} GB of memory. Use fewer images, or scale them to the model's input size."
        )
    x = np.empty((len(files), channels, height, width), np.float32)
    with progress("Reading images", len(files)) as advance:
        for row, file in enumerate(files):
            x[row] = read_image(file, (width, height))[:channels]
            advance(1)
    y, n = np.array([index[label] for _, label in train + test]), len(train)
    return Data.from_arrays(x[:n], y[:n], x[n:], y[n:], name=folder.resolve().name, classes=classes)


def _split(folder: Path) -> tuple[Labelled, Labelled]:
    inside = {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_dir()}
    train, test = (
        next((inside[n] for n in names if n in inside), None) for names in (TRAIN_FOLDERS, TEST_FOLDERS)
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
    found = ((file, file.relative_to(folder).parts) for file in sorted(folder.glob("*/**/*")))
    files = [
        (file, parts[0])
        for file, parts in found
        if file.suffix.lower() in SUFFIXES and not any(part.startswith(".") for part in parts)
    ]
    if not files:
        raise AdvgeomError(f"{folder} has no images in subfolders. Put each class's images in a subfolder.")
    return files


def _unreadable(file: Path, error: Exception) -> AdvgeomError:
    return AdvgeomError(f"{file} cannot be read as an image ({error}). Replace it or remove it.")


def describe_image(file: Path) -> tuple[tuple[int, int], bool]:
    """The upright size, and whether there is colour, from the header alone."""
    try:
        with Image.open(file) as image:
            sideways = image.getexif().get(0x0112, 1) >= 5
            return image.size[::-1] if sideways else image.size, Image.getmodebase(image.mode) != "L"
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise _unreadable(file, error) from error


def read_image(file: Path, size: tuple[int, int]) -> np.ndarray:
    """(1 or 3, height, width) in [0, 1]."""
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
            white = {"I": 65535, "F": 1}.get(
                image.mode[0], 255
            )  # a conversion to RGB would clip the first two
            image = image.convert("RGB" if white == 255 else "F")
    except (OSError, SyntaxError) as error:
        raise _unreadable(file, error) from error
    if image.size != size:
        image = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1) / white
