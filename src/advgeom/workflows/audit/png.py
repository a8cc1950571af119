"""Adversarial examples as image files."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from advgeom.attacks.result import Adversarial
from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.storage import PathLike, write_atomically
from advgeom.core.validation import Bounds
from advgeom.report.images import to_image
from advgeom.runtime.folder import csv_text
from advgeom.workflows.audit.result import Audit

FOLDER = "png"
LIST = "examples.csv"
LEVELS = 256
LISTED_FILE = re.compile(rb"^(\w+/\d+/\d+\.png),", re.MULTILINE)


def png_levels(shape: Sequence[int], bounds: Bounds, levels: int | None) -> int:
    """Return the levels on which examples are exactly what a PNG file stores, or refuse other inputs."""
    unit_range = bounds is not None and all(
        side is not None and bool((torch.as_tensor(side) == end).all()) for end, side in enumerate(bounds)
    )
    if len(shape) != 3 or shape[0] not in (1, 3) or not unit_range or levels not in (None, LEVELS):
        raise AdvgeomError(
            f"PNG files need gray or colour images with bounds (0, 1) and {LEVELS} levels, and these inputs "
            f"have shape {tuple(shape)}, bounds {bounds} and levels={levels}. Leave out --png."
        )
    return LEVELS


def write_pngs(out: PathLike, sets: Mapping[str, Adversarial], audit: Audit) -> None:
    """Write each success to png/ATTACK/LABEL/INDEX.png and list it, in place of an earlier run's files.

    The attacks ran with `png_levels`, so the values that fooled the model are the values that are read back.
    """
    folder = Path(out, FOLDER)
    _clear(folder)
    records, examples = [], []
    indices, audited = audit.indices.tolist(), audit.attacked.nonzero()[:, 0].tolist()
    for name, adv in sets.items():
        for place, example, row in zip(audited, adv.examples, adv.rows(), strict=True):
            if row["success"]:
                index = indices[place]
                examples.append(example)
                records.append(
                    {
                        "file": f"{name}/{row['label']}/{index}.png",
                        "attack": name,
                        "index": index,
                        "name": audit.names[place],
                        "label": row["label"],
                        "predicted": row["predicted"],
                        "predicted_name": audit.classes[row["predicted"]],
                        "distance": row["distance"],
                    }
                )
    if sets:  # The list comes first, so that a killed run leaves no file that the next one cannot clear.
        write_atomically(folder / LIST, csv_text(records))
    with progress("Writing PNG files", len(records)) as advance:
        for record, example in zip(records, examples, strict=True):
            content = io.BytesIO()
            to_image(example).save(content, "png")
            write_atomically(folder / record["file"], content.getvalue())
            advance(1)


def _clear(folder: Path) -> None:
    """Remove the listed files and nothing else."""
    if (folder / LIST).is_file():
        for file in LISTED_FILE.findall((folder / LIST).read_bytes()):
            (folder / file.decode()).unlink(missing_ok=True)
        (folder / LIST).unlink()
