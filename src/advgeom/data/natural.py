"""Natural images as Paiton et al. (2020) prepare them: whitened patches of scenes, and gray CIFAR-10."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.storage import PathLike
from advgeom.core.validation import require_count
from advgeom.data.arrays import require_memory
from advgeom.data.dataset import Data
from advgeom.data.images import SUFFIXES, describe_image, read_image
from advgeom.data.published import home

RAW_SUFFIXES = {".iml", ".imc"}  # Van Hateren's images: big-endian 16-bit values without a header.
RAW_SHAPE = (1024, 1536)
PIXEL_NORM = 31.773287 / 16  # The mean norm of the authors' 16x16 patches, over the root of their size.
LUMA = (0.2989, 0.5870, 0.1140)  # The weights of red, green and blue in gray.
HELD_OUT_EVERY = 5  # A fifth of the images, or of each image, gives the held-out patches.
MARGIN = 4  # Whitening treats the image as periodic, which draws a false edge along its border.
BLACK_LEVEL = 0.01  # This share of the mean luminance is added, so that black has a logarithm.
CUTOFF = 0.7  # Whitening fades out above this share of the Nyquist frequency, where noise dominates.


def natural_patches(
    folder: PathLike | None = None, *, n: int = 100_000, size: int = 16, held_out: bool = False, seed: int = 0
) -> Tensor:
    """Cut random patches from the whitened log luminance of a folder's images.

    Parameters
    ----------
    folder
        A folder of van Hateren `.iml` or `.imc` files, or of photographs of any size. The default is
        `vanhateren` in the data folder.
    n
        The number of patches.
    size
        The side of a patch, in pixels.
    held_out
        Whether to cut from the held-out images, which are every fifth one, or from the others. With
        fewer than five images, the bottom fifth of each is held out.
    seed
        The seed for the patches' places.

    Returns
    -------
    Tensor
        The patches, of shape (n, 1, size, size). They are scaled together to a mean norm of
        1.986 * size, at which the thresholds of Paiton et al. (2020) mean what they did there.

    Raises
    ------
    AdvgeomError
        If the folder has no images, an image is damaged or too small, all are blank, or the patches
        would have more than 2³¹ values.
    """
    require_count("n", n)
    require_count("size", size)
    require_count("seed", seed, 0)
    require_memory(n * size**2, f"{n:,} patches of {size}x{size}", "Ask for fewer.")
    files = _images(home() / "vanhateren" if folder is None else Path(folder))
    few = len(files) < HELD_OUT_EVERY
    files = [file for i, file in enumerate(files, 1) if few or (i % HELD_OUT_EVERY == 0) == held_out]
    random = torch.Generator().manual_seed(int(seed))
    files = [files[i] for i in torch.randperm(len(files), generator=random)[:n]]
    patches = torch.empty(n, 1, size, size, dtype=torch.float32)
    shares = torch.randperm(n, generator=random).tensor_split(len(files))
    with progress("Cutting patches", len(files)) as advance:
        for file, rows in zip(files, shares, strict=True):
            image = whiten(log_luminance(file))[MARGIN:-MARGIN, MARGIN:-MARGIN]
            if few:
                boundary = len(image) - len(image) // HELD_OUT_EVERY
                image = image[boundary:] if held_out else image[:boundary]
            if min(image.shape) < size:
                raise AdvgeomError(
                    f"{file} is too small for {size}x{size} patches. Remove it, or lower size."
                )
            patches[rows, 0] = _random_windows(image, len(rows), size, random)
            advance(1)
    norm = float(patches.flatten(1).norm(dim=1).mean())
    if norm < 1e-6:
        raise AdvgeomError(f"The images in {files[0].parent} are blank. Name a folder of photographs.")
    return patches.mul_(PIXEL_NORM * size / norm)


def _random_windows(image: Tensor, count: int, size: int, random: torch.Generator) -> Tensor:
    windows = image.unfold(0, size, 1).unfold(1, size, 1)
    top, left = (torch.randint(side, (count,), generator=random) for side in windows.shape[:2])
    return windows[top, left]


def log_luminance(file: PathLike) -> Tensor:
    """Read the logarithm of a van Hateren image's or a photograph's luminance, as (height, width).

    A photograph's gamma only scales the logarithm, so it is left in.
    """
    file = Path(file)
    if file.suffix.lower() in RAW_SUFFIXES:
        found = file.stat().st_size
        whole = 2 * math.prod(RAW_SHAPE)
        if found != whole:
            raise AdvgeomError(f"{file} has {found} bytes, but a van Hateren image has {whole}. Replace it.")
        gray = np.fromfile(file, ">u2").reshape(RAW_SHAPE)[:, 2:-2]  # Two columns a side are padding.
    else:
        pixels = read_image(file, describe_image(file).size)
        gray = np.tensordot(LUMA, pixels, 1) if len(pixels) == 3 else pixels[0]
    image = torch.from_numpy(gray.astype(np.float32))
    return (image / image.mean().clamp_min(1e-12) + BLACK_LEVEL).log()


def whiten(images: Tensor) -> Tensor:
    """Filter the last two axes by |f| exp(-(|f| / 0.7)^2 / 2), with f in units of the Nyquist frequency."""
    height, width = images.shape[-2:]
    down = torch.fft.fftfreq(height, 0.5)
    across = torch.fft.rfftfreq(width, 0.5)
    frequency = torch.hypot(down[:, None], across).to(images)
    gain = frequency * torch.exp(-0.5 * (frequency / CUTOFF) ** 2)
    return torch.fft.irfft2(torch.fft.rfft2(images) * gain, s=(height, width))


def gray(data: Data) -> Data:
    """Convert colour images to their luma, rounded down to 8 bits as in the code of Paiton et al."""
    train, test = (
        (torch.einsum("nchw,c->nhw", x, x.new_tensor(LUMA))[:, None] * 255).floor_().div_(255)
        for x in (data.x_train, data.x_test)
    )
    return replace(data, name=f"gray-{data.name}", x_train=train, x_test=test)


def _images(folder: Path) -> list[Path]:
    files = [
        file
        for file in sorted(folder.glob("**/*"))
        if file.suffix.lower() in SUFFIXES | RAW_SUFFIXES and not file.name.startswith(".")
    ]
    if not files:
        raise AdvgeomError(
            f"{folder} has no natural images. Put photographs there, or .iml or .imc files from "
            "http://bethgelab.org/datasets/vanhateren/, or name another folder."
        )
    return files
