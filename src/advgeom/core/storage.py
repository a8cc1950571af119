"""Atomic writes, and the one file format: safetensors with a versioned, checksummed JSON header."""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError

FORMAT = 1
PARTIAL = ".{}.partial"  # a file that is being written
PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes | str) -> Path:
    """Replace `path` in one step, so that a reader sees the old file or the new one, whole."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL.format(uuid.uuid4().hex))
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # a full disk names no file, and other errors name the temporary one
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
    return path


def fingerprint(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """SHA-256 of `text` and of each tensor's name, type, shape and values."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel():
            values = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
            digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As safetensors takes them: contiguous, on the CPU, and sharing no memory."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def write_tensors(path: PathLike, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> Path:
    """Store tensors with a JSON header, whose "kind" says what the file holds."""
    copies, text = copied(tensors), json.dumps(header)
    metadata = {"advgeom_format": str(FORMAT), "header": text, "sha256": fingerprint(copies, text)}
    return write_atomically(path, safetensors.torch.save(copies, metadata))


def read_tensors(path: PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and header that `write_tensors` stored."""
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
