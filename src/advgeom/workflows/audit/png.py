"""Adversarial examples as image files."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.storage import PathLike, write_atomically
from advgeom.core.validation import Bounds

FOLDER, LIST, LEVELS = "png", "examples.csv", 256


def png_levels(shape: Sequence[int], bounds: Bounds, levels: int | None) -> int:
    """The levels with which an attack's examples are exactly what a PNG file stores."""
    unit = bounds is not None and all(
        side is not None and bool((torch.as_tensor(side) == end).all()) for end, side in enumerate(bounds)
    )
    if len(shape) != 3 or shape[0] not in (1, 3) or not unit or levels not in (None, LEVELS):
        raise AdvgeomError(
            f"PNG files need gray or colour images with bounds (0, 1) and {LEVELS} levels, and these inputs "
            f"have shape {tuple(shape)}, bounds {bounds} and levels={levels}. Leave out --png."
        )
    return LEVELS


def write_pngs(
    out: PathLike, sets: Mapping[str, Adversarial], indices: Tensor, classes: Sequence[str]
) -> None:
    """Write each success to png/ATTACK/LABEL/INDEX.png and list it, in place of an earlier run's files.

    The attacks ran with `png_levels`, so the values that fooled the model are the values that are read back.
    """
    folder, table = Path(out, FOLDER), io.StringIO()
    _clear(folder)
    writer, files = csv.writer(table), dict[str, Tensor]()
    writer.writerow(("file", "attack", "index", "label", "predicted", "predicted_name", "distance"))
    for name, adv in sets.items():
        for index, example, row in zip(indices.tolist(), adv.examples, adv.rows(), strict=True):
            if row["success"]:
                files[file := f"{name}/{row['label']}/{index}.png"] = example
                found: tuple[Any, ...] = row["predicted"], classes[row["predicted"]], row["distance"]
                writer.writerow((file, name, index, row["label"], *found))
    if sets:  # the list comes first, so that a killed run leaves no file that the next one cannot clear
        write_atomically(folder / LIST, table.getvalue())
    with progress("Writing PNG files", len(files)) as advance:
        for file, example in files.items():
            pixels = (example.float() * 255).round().byte().permute(1, 2, 0).squeeze(2).cpu().numpy()
            Image.fromarray(pixels).save(content := io.BytesIO(), "png")
            write_atomically(folder / file, content.getvalue())
            advance(1)


def _clear(folder: Path) -> None:
    """Remove the listed files and nothing else."""
    if (folder / LIST).is_file():
        for file in re.findall(rb"(?m)^(\w+/\d+/\d+\.png),", (folder / LIST).read_bytes()):
            (folder / file.decode()).unlink(missing_ok=True)
        (folder / LIST).unlink()
