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

RAW_SUFFIXES, RAW_SHAPE = {".iml", ".imc"}, (1024, 1536)
PIXEL_NORM = 31.773287 / 16  # the mean norm of the authors' 16x16 patches, over the root of their size
LUMA = (0.2989, 0.5870, 0.1140)
HELD_OUT_EVERY = 5
MARGIN = 4  # whitening treats the image as periodic, which draws a false edge along its border


def natural_patches(
    folder: PathLike | None = None, *, n: int = 100_000, size: int = 16, held_out: bool = False, seed: int = 0
) -> Tensor:
    """Random (n, 1, size, size) patches of the whitened log luminance of a folder's images.

    The folder (default: `vanhateren` in the data folder) holds van Hateren `.iml` or `.imc` files, or
    photographs of any size. Every fifth image gives the `held_out` patches and the others give the
    rest; with fewer than five, the bottom fifth of each is held out. Patches are scaled together to a
    mean norm of 1.986 * size, at which the paper's thresholds mean what they did there.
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
                image = image.tensor_split([len(image) - len(image) // HELD_OUT_EVERY])[held_out]
            if min(image.shape) < size:
                raise AdvgeomError(
                    f"{file} is too small for {size}x{size} patches. Remove it, or lower size."
                )
            windows = image.unfold(0, size, 1).unfold(1, size, 1)
            top, left = (torch.randint(side, rows.shape, generator=random) for side in windows.shape[:2])
            patches[rows, 0] = windows[top, left]
            advance(1)
    norm = float(patches.flatten(1).norm(dim=1).mean())
    if norm < 1e-6:
        raise AdvgeomError(f"The images in {files[0].parent} are blank. Name a folder of photographs.")
    return patches.mul_(PIXEL_NORM * size / norm)


def log_luminance(file: PathLike) -> Tensor:
    """The (height, width) logarithm of a van Hateren image or a photograph.

    A floor of 1% of the mean is added first, since black pixels occur. A photograph's gamma only
    scales the logarithm, so it is left in.
    """
    file = Path(file)
    if file.suffix.lower() in RAW_SUFFIXES:
        if (found := file.stat().st_size) != (whole := 2 * math.prod(RAW_SHAPE)):
            raise AdvgeomError(f"{file} has {found} bytes, but a van Hateren image has {whole}. Replace it.")
        gray = np.fromfile(file, ">u2").reshape(RAW_SHAPE)[:, 2:-2]  # two columns a side are padding
    else:
        pixels = read_image(file, describe_image(file).size)
        gray = np.tensordot(LUMA, pixels, 1) if len(pixels) == 3 else pixels[0]
    image = torch.from_numpy(gray.astype(np.float32))
    return (image / image.mean().clamp_min(1e-12) + 0.01).log()


def whiten(images: Tensor) -> Tensor:
    """Filter the last two axes by |f| exp(-(|f| / 0.7)^2 / 2), with f in units of the Nyquist frequency."""
    height, width = images.shape[-2:]
    down, across = torch.fft.fftfreq(height, 0.5), torch.fft.rfftfreq(width, 0.5)
    frequency = torch.hypot(down[:, None], across).to(images)
    gain = frequency * torch.exp(-0.5 * (frequency / 0.7) ** 2)
    return torch.fft.irfft2(torch.fft.rfft2(images) * gain, s=(height, width))


def gray(data: Data) -> Data:
    """Colour images as their luma, rounded down to 8 bits as in the authors' code."""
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
