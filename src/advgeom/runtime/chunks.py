"""Saving chunks of work as files, finding them again, and discarding them when the model has changed."""

import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import console
from advgeom.core.results import read_value, write_value
from advgeom.runtime.cache import Cache, work_files

# Outputs agree within this many machine epsilons, since another batch size may round differently.
ROUNDING_EPSILONS = 100
# The same limit for half precision, where that many epsilons would hide a real change.
MAX_RELATIVE_ROUNDING = 0.01
# The share of the size limit that one trace's activations may fill. The rest is left for chunks.
ACTIVATION_SHARE = 0.8
# The share of the free disk space that activations may take, so that the results still fit.
FREE_DISK_SHARE = 0.5


class Chunk(NamedTuple):
    """What is saved of one chunk.

    Attributes
    ----------
    name
        The hash of everything that decides the outcome.
    outcome
        What the job computed.
    outputs
        What the model returned at the points that the outcome rests on, if the job can replay them.
    searched
        Whether the outcome comes from a search. Another run may then use it only as a warm start.
    """

    name: str
    outcome: Any
    outputs: Tensor | None = None
    searched: bool = False

    def matches(self, outputs: Tensor | None) -> bool:
        """Tell whether `outputs` equal the saved ones up to rounding. NaN equals NaN."""
        saved = self.outputs
        if saved is None or outputs is None or (saved.shape, saved.dtype) != (outputs.shape, outputs.dtype):
            return False
        if not saved.is_floating_point():
            return torch.equal(saved, outputs)
        tolerance = min(ROUNDING_EPSILONS * torch.finfo(saved.dtype).eps, MAX_RELATIVE_ROUNDING)
        # The median gives the scale, because a masked class may sit at -1e9.
        typical = float(saved[saved.isfinite()].double().abs().median().nan_to_num())
        return torch.allclose(outputs, saved, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


class ChunkStore:
    """The chunks of one unfinished run, and those of finished runs if reuse is on.

    Parameters
    ----------
    folder
        The run's own work folder.
    cache
        Where finished runs leave their work, or None if reuse is off.
    """

    def __init__(self, folder: Path, cache: Cache | None = None) -> None:
        self.folder = folder
        self.cache = cache
        self.notes: list[str] = []
        self._began = time.time()
        self._trusted = True
        self._resumed = False
        self._saved_here: set[str] = set()

    def find(self, name: str) -> tuple[Chunk | None, bool]:
        """Return the chunk of this name and whether it is from the cache. A damaged one counts as missing."""
        for folder in self._folders() if self._trusted else ():
            path = folder / f"{name}.chunk"
            with suppress(AdvgeomError, OSError):
                chunk = Chunk(*read_value(path, "chunk"))
                if chunk.name == name:
                    os.utime(path)  # The cache drops what was used longest ago.
                    return chunk, folder != self.folder
        return None, False

    def save(self, chunk: Chunk) -> None:
        """Write a chunk into the run's own folder."""
        write_value(self.folder / f"{chunk.name}.chunk", tuple(chunk), "chunk")
        self._saved_here.add(chunk.name)

    def distrust(self, evidence: Chunk) -> None:
        """Delete all saved work, because the model no longer gives the outputs saved in `evidence`.

        The model has changed in a way that the hashes missed, so chunks that look right may be stale too.
        The evidence goes last. Another worker, or a run that resumes this one, then finds either the
        evidence or nothing.
        """
        self._trusted = False
        files = [file for folder in self._folders() for file in work_files(folder)]
        for file in sorted(files, key=lambda file: file.stem == evidence.name):
            with suppress(OSError):
                file.unlink()
        _say("The model no longer gives the outputs that were saved, so the saved work is discarded.")
        if self._resumed or self.notes:
            self.add_notes(
                "The model turned out to have changed after some saved work had already been used. "
                "Run again to compute everything with the present model."
            )

    def announce_use(self, chunk: Chunk, from_cache: bool) -> None:
        """Tell the user, once, that saved work is being used."""
        if from_cache:
            self._announce_reuse()
        elif not self._resumed and chunk.name not in self._saved_here:
            self._resumed = True
            _say(f"Resuming from the work that is saved in {self.folder}.")

    def announce_warm_start(self) -> None:
        """Tell the user, once, that a search starts from another run's outcome."""
        self.add_notes("Searches started from examples of an earlier run, because ADVGEOM_CACHE is set.")

    def add_notes(self, *notes: str) -> None:
        """Print each new note on standard error, and remember it for the report."""
        for note in notes:
            if note not in self.notes:
                self.notes.append(note)
                _say(note)

    def activation_files(self, sizes: Mapping[str, int]) -> dict[str, Path]:
        """Create or find a file for each name that there is room for. See `Runner.activation_files`."""
        if self.cache is None:
            return {}
        files = {}
        room = ACTIVATION_SHARE * self.cache.max_bytes
        growth = 0
        with suppress(OSError):
            free = FREE_DISK_SHARE * shutil.disk_usage(self.cache.folder).free
            for name, size in sizes.items():
                path = self.cache.folder / f"{name}.rows"
                present = path.stat().st_size if path.exists() else 0
                if size > room or growth + size - present > free:
                    continue
                if present and path.stat().st_mtime < self._began:
                    self._announce_reuse()
                path.touch()
                files[name] = path
                room -= size
                growth += size - present
        self.cache.trim(reserve=growth)
        return files

    def finish(self) -> None:
        """Empty the work folder: into the cache if reuse is on, and otherwise by deleting."""
        if self.cache:
            self.cache.take(work_files(self.folder))
        for file in work_files(self.folder):
            file.unlink(missing_ok=True)

    def _folders(self) -> list[Path]:
        return [self.folder, self.cache.folder] if self.cache else [self.folder]

    def _announce_reuse(self) -> None:
        self.add_notes(
            "Work of an earlier run with the same model, data and settings was reused, "
            "because ADVGEOM_CACHE is set."
        )


def _say(sentence: str) -> None:
    console.print(sentence, soft_wrap=True)
