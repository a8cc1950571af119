"""Decoding one image file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from advgeom.core.errors import AdvgeomError
from advgeom.core.prepared import Framing

SUFFIXES = {
    *(".png", ".apng", ".gif", ".webp", ".avif", ".bmp", ".dib", ".tif", ".tiff"),
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".jp2"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
}
QUARTER_TURNS = (5, 6, 7, 8)  # The EXIF orientations that exchange width and height.
WHITE_BY_MODE = {"I": 65535, "F": 1}  # Pillow's modes for 16-bit and floating-point gray. Others have 255.


class ImageHeader(NamedTuple):
    """What can be known of an image without decoding it."""

    size: tuple[int, int]  # The width and the height, when upright.
    colour: bool
    turned: bool  # Its EXIF tag rotates or mirrors it.
    transparent: bool


def describe_image(file: Path) -> ImageHeader:
    """Read an image's header."""
    with _opened(file) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return ImageHeader(
            size=image.size[::-1] if orientation in QUARTER_TURNS else image.size,
            colour=Image.getmodebase(image.mode) != "L",
            turned=orientation in range(2, 9),
            transparent=image.has_transparency_data,
        )


def read_image(
    file: Path, size: tuple[int, int], *, gray: bool = False, framing: Framing | None = None
) -> np.ndarray:
    """Decode an image as an upright array of shape (1 or 3, height, width) in [0, 1].

    An image that does not have `size`, which is (width, height), is brought to it by `framing`, or
    else by scaling it and cropping its centre.
    """
    with _opened(file) as stored:
        image = ImageOps.exif_transpose(stored)
        white = WHITE_BY_MODE.get(image.mode[0], 255)
        # Converting a deep image to 8 bits would clip it, so it becomes floating point.
        image = image.convert("F" if white != 255 else "L" if gray else "RGB")
    if image.mode == "F":
        values = np.asarray(image)
        if not np.array_equal(values.clip(0, white), values):
            raise AdvgeomError(
                f"{file} has values outside 0 to {white}. Scale them, or save the data as .npz."
            )
    if image.size != size and framing is not None:
        if image.mode == "F":
            image = Image.fromarray((np.asarray(image) * (255 / white)).round().astype(np.uint8))
            white = 255
        image = framing(image)
    if image.size != size:
        image = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(
        np.asarray(image.convert("L") if gray and image.mode != "F" else image, np.float32)
    )
    return pixels.transpose(2, 0, 1) / white


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise AdvgeomError(
            f"{file} cannot be read as an image ({error}). Replace it or remove it."
        ) from error
