"""Atomic writes, and the one file format: safetensors with a versioned, checksummed JSON header."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError

FORMAT = 1
# A write starts again if another process ends one to the same path meanwhile, up to this many times.
WRITE_ATTEMPTS = 100
PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes | str) -> Path:
    """Replace a file in one step, so that a reader sees either the old content or the new, whole.

    The content is first written into a hidden `.partial` folder whose name follows from the file's. The
    next write to the same path therefore clears away whatever a killed process left there.

    Parameters
    ----------
    path
        The file to write. Its folder is created if need be.
    content
        Bytes, or text to store as UTF-8.

    Returns
    -------
    Path
        The file that was written.

    Raises
    ------
    OSError
        If the file cannot be written. The error names `path`.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content.encode() if isinstance(content, str) else content
    try:
        for _ in range(WRITE_ATTEMPTS - 1):
            with suppress(FileNotFoundError):
                return _write_and_rename(path, data)
        return _write_and_rename(path, data)
    except OSError as error:  # A full disk names no file, and other errors name the temporary one.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def _write_and_rename(path: Path, data: bytes) -> Path:
    staging = _staging_folder(path)
    partial = staging / uuid.uuid4().hex
    try:
        with suppress(FileExistsError):
            staging.mkdir()
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (
        FileNotFoundError
    ):  # Another writer has finished and cleared the folder, which may be in use again.
        raise
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    shutil.rmtree(staging, ignore_errors=True)
    return path


def _staging_folder(path: Path) -> Path:
    return path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:32]}.partial")


def remove_file(path: Path) -> None:
    """Delete a file if it exists, and whatever a killed write to it has left."""
    path.unlink(missing_ok=True)
    shutil.rmtree(_staging_folder(path), ignore_errors=True)


def remove_partial_files(folder: Path, depth: int = 0) -> None:
    """Delete what killed writes have left in `folder`, and in its subfolders down to `depth` levels."""
    for level in range(depth + 1):
        for leftover in list(folder.glob("*/" * level + "." + "[0-9a-f]" * 32 + ".partial")):
            shutil.rmtree(leftover, ignore_errors=True)
            with suppress(OSError):
                leftover.unlink()  # Earlier versions left a plain file.


def fingerprint(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """Return the SHA-256 of `text` and of each tensor's name, type, shape and values."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel():
            values = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
            digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors into the form that safetensors takes: contiguous, on the CPU, and sharing no memory."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def write_tensors(path: PathLike, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> Path:
    """Store tensors with a JSON header and a checksum, in one safetensors file.

    Parameters
    ----------
    path
        The file to write, atomically.
    tensors
        The tensors by name, on any device.
    header
        JSON values. The entry "kind" says what the file holds.

    Returns
    -------
    Path
        The file that was written.
    """
    copies = copied(tensors)
    text = json.dumps(header)
    metadata = {"advgeom_format": str(FORMAT), "header": text, "sha256": fingerprint(copies, text)}
    return write_atomically(path, safetensors.torch.save(copies, metadata))


def stored_kind(path: PathLike) -> str | None:
    """Say what a file that `write_tensors` stored holds, without reading it all. Anything else gives None."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
        return json.loads(metadata["header"])["kind"] if "advgeom_format" in metadata else None
    except (OSError, ValueError, KeyError, safetensors.SafetensorError):
        return None


def read_tensors(path: PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read a file that `write_tensors` stored.

    Parameters
    ----------
    path
        The file.

    Returns
    -------
    tensors : dict
        The tensors by name, on the CPU.
    header : dict
        The JSON header.

    Raises
    ------
    AdvgeomError
        If the file is missing, damaged, not advgeom's, or in a newer format.
    """
    if not Path(path).is_file():
        raise AdvgeomError(f"{path} is not a file. Check the path.")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise AdvgeomError(f"{path} is damaged or is not a safetensors file ({error}).") from error
    if "advgeom_format" not in metadata:
        raise AdvgeomError(f"{path} was not written by advgeom. Load plain weights into their model instead.")
    if metadata["advgeom_format"] != str(FORMAT):
        raise AdvgeomError(
            f"{path} has format {metadata['advgeom_format']}; this version reads {FORMAT}. Upgrade advgeom."
        )
    if fingerprint(tensors, metadata.get("header", "")) != metadata.get("sha256"):
        raise AdvgeomError(f"{path} is damaged: its checksum does not match. Restore it or make it again.")
    return tensors, json.loads(metadata["header"])
