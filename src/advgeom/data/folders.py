"""Reading a folder of images with one subfolder per class."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.prepared import Framing
from advgeom.core.rows import Inputs, Rows
from advgeom.data.arrays import SPLIT_NOTE, TEST_EVERY
from advgeom.data.dataset import TEST_NAMES, TRAIN_NAMES, Data
from advgeom.data.images import SUFFIXES, ImageHeader, describe_image, read_image
from advgeom.data.labels import from_text_labels, listing
from advgeom.data.origins import Origins

HEADERS_FOR_SIZE = 100_000  # At most so many evenly spread images decide the default size.
HEADERS_FOR_NOTES = 1_000  # With a given size, fewer will do to say what happens to the images.
MAX_IMAGE_VALUES = 1 << 24  # Larger inputs are nearly always photographs that were meant to be scaled.
SPLIT_LIKE = re.compile(r"(?i)(?<![a-z])(train|test|val)(ing|id|idation)?(?![a-z])")
GRAY_NOTE = "The images are gray, and are repeated as three channels."


@dataclass(frozen=True)
class _Listing:
    """The image files of a data set, each with its class folder's name and its split."""

    files: list[Path]
    labels: list[str]
    testing: list[bool]
    notes: list[str]


def read_folder(
    folder: Path, shape: Sequence[int] | None = None, framing: Framing | None = None
) -> Data[Inputs]:
    """Open `train/CLASS/` beside `test/CLASS/`, or `CLASS/` with every fifth image for testing.

    Images are decoded when they are indexed, and brought to `shape` by `framing`, or else by scaling and
    cropping. The default shape has the commonest size, and is gray only if all images are.
    """
    found = _find_images(folder)
    files = found.files
    most = HEADERS_FOR_SIZE if shape is None else HEADERS_FOR_NOTES
    headers = [describe_image(file) for file in files[:: math.ceil(len(files) / most)]]
    colour = any(header.colour for header in headers)
    if len(headers) < len(files) and not colour and (shape is None or shape[0] == 3):
        colour = any(describe_image(file).colour for file in files)
    if shape is None:
        width, height = Counter(header.size for header in headers).most_common(1)[0][0]
        shape = (3 if colour else 1, height, width)
    _require_image_shape(shape)

    notes = found.notes + _conversion_notes(headers, len(files), shape, colour, framed=framing is not None)
    x = _decoded_on_demand(files, shape, framing)
    testing = torch.tensor(found.testing)
    origins = Origins.named("/".join(file.parts[len(folder.parts) :]) for file in files)
    name = folder.resolve().name
    data = from_text_labels(x, found.labels, testing, name=name, notes=notes, origins=origins)
    return replace(data, doubts=replace(data.doubts, gray_as_colour=shape[0] == 3 and not colour))


def _require_image_shape(shape: Sequence[int]) -> None:
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise AdvgeomError(
            f"Images cannot have shape {tuple(shape)}. Give 1 or 3 channels, height and width."
        )
    if math.prod(shape) > MAX_IMAGE_VALUES:
        raise AdvgeomError(
            f"Images of {shape[2]}x{shape[1]} pixels are over the limit of {MAX_IMAGE_VALUES:,} values each. "
            "Give the size that the model takes, such as --shape 3,224,224."
        )


def _conversion_notes(
    headers: list[ImageHeader], total: int, shape: Sequence[int], colour: bool, *, framed: bool
) -> list[str]:
    """Say how many images each conversion changes."""
    channels, height, width = shape
    how = "as the model's own preprocessing does" if framed else "about their centre"
    counts = {
        f"scaled and cropped to {width}x{height} pixels, {how}": sum(
            header.size != (width, height) for header in headers
        ),
        "converted from colour to gray": sum(header.colour and channels == 1 for header in headers),
        "converted from gray to colour": sum(not header.colour and channels == 3 for header in headers),
        "turned upright by their EXIF tag": sum(header.turned for header in headers),
        "read without their transparency": sum(header.transparent for header in headers),
    }
    if channels == 3 and not colour:
        del counts["converted from gray to colour"]
    examined = f"{total:,} images" if len(headers) == total else f"a sample of {len(headers):,} images"
    notes = [f"{count:,} of {examined} are {what}." for what, count in counts.items() if count]
    return [*notes, GRAY_NOTE] if channels == 3 and not colour else notes


def _decoded_on_demand(files: list[Path], shape: Sequence[int], framing: Framing | None) -> Rows:
    channels, height, width = shape

    def read(rows: list[int]) -> Tensor:
        x = np.empty((len(rows), channels, height, width), np.float32)
        threads = torch.get_num_threads()

        def fill(start: int) -> None:
            for place in range(start, len(rows), threads):
                x[place] = read_image(
                    files[rows[place]], (width, height), gray=channels == 1, framing=framing
                )

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, range(threads)))
        return torch.from_numpy(x)

    return Rows(read, torch.arange(len(files)), torch.empty(0, *shape, dtype=torch.float32))


def _find_images(folder: Path) -> _Listing:
    """List the images of both splits. A folder that only wraps another one is looked through."""
    inside = {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_dir()}
    trains = [inside[name] for name in TRAIN_NAMES if name in inside]
    tests = [inside[name] for name in TEST_NAMES if name in inside]
    if trains and tests:
        train, test = _list_classes(trains[0]), _list_classes(tests[0])
        notes = train.notes + test.notes
        if unused := [path.name for path in trains[1:] + tests[1:]]:
            notes.append(f"The test images are those in {tests[0].name}. Not used: {listing(unused)}.")
        testing = [False] * len(train.files) + [True] * len(test.files)
        return _Listing(train.files + test.files, train.labels + test.labels, testing, notes)

    found = _list_classes(folder)
    nested = {
        label for file, label in zip(found.files, found.labels, strict=True) if file.parent != folder / label
    }
    if len(nested) == len(set(found.labels)) == 1:
        return _find_images(folder / nested.pop())
    if splits := sorted(filter(SPLIT_LIKE.search, nested)):
        raise AdvgeomError(
            f"{folder / splits[0]} looks like a split with classes inside, not like a class. "
            "Name the splits train and test, or give the folder that holds the classes."
        )
    return replace(found, notes=[*found.notes, SPLIT_NOTE])


def _list_classes(folder: Path) -> _Listing:
    """List the images in each subfolder, at any depth, and mark every fifth for testing."""
    files, labels, skipped = [], [], []
    for file in sorted(folder.glob("*/**/*")):
        parts = file.parts[len(folder.parts) :]
        if any(part.startswith(".") or part == "__MACOSX" for part in parts):
            continue
        if file.suffix.lower() in SUFFIXES:
            files.append(file)
            labels.append(parts[0])
        elif file.is_file():
            skipped.append(file.suffix.lower() or file.name)
    if not files:
        raise AdvgeomError(f"{folder} has no images in subfolders. Put each class's images in a subfolder.")
    notes = []
    if skipped:
        kinds = listing(f"{count:,} {suffix}" for suffix, count in Counter(skipped).most_common())
        notes.append(
            f"Files in {folder.resolve().name} that are of no known image type are skipped: {kinds}."
        )
    return _Listing(files, labels, [place % TEST_EVERY == 0 for place in range(len(files))], notes)
