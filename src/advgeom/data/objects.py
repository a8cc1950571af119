"""Reading labelled inputs from Python objects."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.rows import Inputs, Rows
from advgeom.core.validation import as_features, as_inputs, as_labels, as_tensor

INPUT_KEYS, LABEL_KEYS = ("pixel_values", "image", "img", "input", "x"), ("label", "labels", "target", "y")


def is_pair(value: Any) -> bool:
    """Whether this is (inputs, labels), and not two batches or two data sets."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    x, y = value
    if isinstance(x, tuple | list):  # plain numbers in lists
        return hasattr(y, "__array__") or (isinstance(y, tuple | list) and all(map(np.isscalar, y)))
    return isinstance(x, Rows) or hasattr(x, "__array__")


def labelled(value: Any, name: str) -> tuple[Inputs, Tensor]:
    """The inputs and labels of (x, y), a `Dataset`, a `DataLoader`, or any iterable of (x, y) batches.

    A memory-mapped array stays in its file. Data sets and batches are read once, under a fixed seed, into a
    temporary file: later passes then see the same values, whatever was shuffled or augmented.
    """
    if not is_pair(value):
        if not (_indexed(value) or isinstance(value, Iterable)) or isinstance(
            value, str | Tensor | np.ndarray
        ):
            raise AdvgeomError(
                f"{name} is a {type(value).__name__}, but must be a pair (x, y), a Dataset or a DataLoader."
            )
        with torch.random.fork_rng([]), progress(f"Reading {name}", None):
            torch.default_generator.manual_seed(0)
            return _spool(value, name)
    x, y = value
    if isinstance(x, np.memmap) and len(x):
        x = Rows(
            lambda rows: as_features(value[0][rows], f"{name} x"),
            torch.arange(len(x)),
            as_features(x[:1], f"{name} x")[:0],
        )
    x = x if isinstance(x, Rows) else as_inputs(x, f"{name} x")
    return x, as_labels(y, len(x), name=f"{name} y").cpu()


def _spool(source: Any, name: str) -> tuple[Rows, Tensor]:
    file, lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115 (`read` closes it)
    like, labels = torch.empty(0), list[int]()

    def read(rows: list[int]) -> Tensor:
        values = like.new_empty(len(rows), *like.shape[1:])
        with lock:
            for row, target in zip(rows, _bytes(values), strict=True):
                file.seek(row * len(target))
                file.readinto(target)
        return values

    weakref.finalize(read, file.close)
    for x, y in _batches(source, name):
        if not labels:
            like = x[:0].clone()
            _require_room(source, x, name)
        elif x.shape[1:] != like.shape[1:]:
            raise AdvgeomError(
                f"Input {len(labels)} of {name} has shape {tuple(x.shape[1:])}, and those before it "
                f"{tuple(like.shape[1:])}. Give all inputs one shape."
            )
        file.write(_bytes(x.to(like)))
        labels += as_labels(y, len(x), name=f"{name} y").tolist()
    if not labels:
        raise AdvgeomError(f"{name} is empty, or is an iterator that has been read already. Pass a new one.")
    return Rows(read, torch.arange(len(labels)), like), torch.tensor(labels)


def _bytes(x: Tensor) -> Any:
    return x.contiguous().view(-1).view(torch.uint8).view(len(x), -1).numpy()


def _require_room(source: Any, batch: Tensor, name: str) -> None:
    rows = getattr(source, "sampler", source)  # a loader's own length counts batches
    if isinstance(rows, Sized) and (needed := len(rows) * batch[0].nbytes):
        folder = tempfile.gettempdir()
        if needed > (free := shutil.disk_usage(folder).free):
            raise AdvgeomError(
                f"A copy of {name} needs {needed / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB free. "
                "Pass a Subset, set TMPDIR to a larger disk, or name an image folder, which is not copied."
            )


def _batches(source: Any, name: str) -> Iterator[tuple[Tensor, Any]]:
    single = (indexed := _indexed(source)) or isinstance(source, Dataset)
    if indexed:
        source = map(source.__getitem__, range(len(source)))
    elif isinstance(source, DataLoader) and _merely_shuffles(source):
        kept = ("batch_size", "num_workers", "collate_fn", "worker_init_fn")
        source = DataLoader(source.dataset, **{option: getattr(source, option) for option in kept})
    for item in source:
        parts = item
        if isinstance(item, Mapping):
            parts = [next((item[k] for k in keys if k in item), None) for keys in (INPUT_KEYS, LABEL_KEYS)]
        if not isinstance(parts, tuple | list) or len(parts) < 2 or parts[0] is None or parts[1] is None:
            raise AdvgeomError(f"{name} yields a {type(item).__name__}. Make it yield (input, label) pairs.")
        x = as_tensor(_pixels(parts[0]), f"{name} x")
        y = as_tensor(parts[1], f"{name} y")
        if y.ndim == 0 or (single and y.shape == (1,)):  # one input, not a batch
            x, y = x[None], y.reshape(1)
        elif indexed:
            raise AdvgeomError(
                f"{name} has a label of shape {tuple(y.shape)}. Give each input one class index."
            )
        if len(x):
            yield as_features(x, f"{name} x").cpu(), y


def _indexed(source: Any) -> bool:
    """Whether this is a map-style data set, which need not subclass `Dataset`."""
    iterated = isinstance(source, IterableDataset if isinstance(source, Dataset) else Iterable)
    return isinstance(source, Sized) and hasattr(source, "__getitem__") and not iterated


def _pixels(value: Any) -> Any:
    if not isinstance(value, Image.Image):
        return value
    return np.array(value if value.mode in ("L", "F") or value.mode[0] == "I" else value.convert("RGB"))


def _merely_shuffles(loader: DataLoader) -> bool:
    """Such a loader is read in its data set's order, so that a result's indices mean something."""
    sampler = loader.sampler
    return (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and isinstance(loader.dataset, Sized)
        and len(sampler) == len(loader.dataset)
    )
