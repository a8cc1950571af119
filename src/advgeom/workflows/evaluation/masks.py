"""Reading a mask from a file, and bringing it to the layout of the inputs."""

import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.storage import PathLike
from advgeom.threat.norms import find_channel_axis


def read_mask(file: PathLike, shape: tuple[int, ...], inputs: int) -> Tensor:
    """Read which features may change, from a .npy file or from an image that is white there.

    Parameters
    ----------
    file
        It holds one mask for all inputs or, as a .npy file, one for each test input. A mask for images needs
        no channel axis.
    shape
        The shape of one input.
    inputs
        The number of test inputs.

    Returns
    -------
    Tensor
        The mask, which broadcasts to the test inputs.

    Raises
    ------
    AdvgeomError
        If the file cannot be read, does not fit the inputs, or lets nothing change.
    """
    path = Path(file).expanduser()
    if not path.is_file():
        raise AdvgeomError(f"There is no mask file {file}. Name a .npy file or an image.")
    mask = _read_array(path) if path.suffix.lower() == ".npy" else _read_picture(path)
    if not mask.any():
        raise AdvgeomError(
            f"The mask {path.name} lets nothing change. Make it white, or 1, where an attack may act."
        )
    for rows in (1, inputs):
        own = tuple(mask.shape) if rows == 1 else tuple(mask.shape[1:]) if len(mask) == rows else None
        fitted = None if own is None else _fitted(torch.from_numpy(mask).reshape(rows, *own), shape)
        if fitted is not None:
            return fitted
    raise AdvgeomError(
        f"The mask {path.name} has shape {mask.shape}, and an input has {shape}. Give the mask the inputs' "
        f"height and width, or save one for each of the {inputs:,} test inputs in a .npy file."
    )


def _read_array(path: Path) -> np.ndarray:
    try:
        values = np.atleast_1d(np.load(path, allow_pickle=False))
    except (OSError, ValueError, EOFError) as error:
        raise AdvgeomError(f"{path} is no array of numbers ({error}). Save it with numpy.save.") from error
    if values.dtype.kind not in "buif" or not any(np.isin(values, (0, on)).all() for on in (1, 255)):
        raise AdvgeomError(f"The mask {path.name} holds other values than 0 and 1. Save it as booleans.")
    return np.ascontiguousarray(values != 0)


def _read_picture(path: Path) -> np.ndarray:
    """Take the pixels that are at least half as bright as the brightest, which also suits a mask of 0 and 1.

    Transparent pixels are dark. A shape in one colour on a transparent ground is therefore marked, and that
    holds for black too.
    """
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.has_transparency_data:
                gray, opacity = np.moveaxis(np.asarray(image.convert("RGBA").convert("LA"), float), 2, 0)
                is_black_shape = not (gray * opacity).any() and opacity.min() < opacity.max()
                brightness = opacity if is_black_shape else gray * opacity
            else:
                brightness = np.asarray(image.convert("F"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise AdvgeomError(
            f"{path} is neither a .npy file nor an image ({error}). Save it as one."
        ) from error
    return (brightness > 0) & (brightness >= brightness.max() / 2)


def _fitted(masks: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """Give a batch of masks the axes of the inputs, or return None if they have another size."""
    own = tuple(masks.shape[1:])
    if own == shape:
        return masks
    if len(shape) == 1:  # Images that are stored flat.
        return masks.flatten(1) if math.prod(own) == shape[0] else None
    axis = find_channel_axis(shape)
    if axis is None:
        return masks.reshape(-1, *shape) if own in ((1, *shape), (*shape, 1)) else None
    sides = shape[:axis] + shape[axis + 1 :]
    if own == sides:
        return masks.unsqueeze(axis + 1)
    for channels in (1, shape[axis]):
        for place, layout in ((1, (channels, *sides)), (-1, (*sides, channels))):
            if own == layout:
                return masks.movedim(place, axis + 1)
    return None
