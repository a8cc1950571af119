"""Reading labelled inputs from Python objects: arrays, a `Dataset`, a `DataLoader` or batches."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.rows import Inputs, Rows
from advgeom.core.validation import as_inputs, as_labels, as_tensor
from advgeom.data.arrays import LabelledSet, as_features, count_values, require_memory
from advgeom.data.dataset import PARTS, Data, Doubts, from_splits

INPUT_KEYS = ("pixel_values", "image", "img", "input", "x")  # Of a dict item, in order of preference.
LABEL_KEYS = ("label", "labels", "target", "y")


def read_objects(source: Any) -> Data:
    """Make a data set from four arrays, from (train, test), or from one set that is then split."""
    listed = isinstance(source, tuple | list)
    if listed and len(source) == len(PARTS) and not all(map(_is_pair, source)):
        source = source[:2], source[2:]
    elif not listed or len(source) != 2 or _is_pair(source):
        return _with_class_names(*_read_set(source, "data").split(), source)
    require_memory(sum(count_values(part[0]) for part in source if _in_memory(part)), "The inputs")
    train, test = source
    return _with_class_names(_read_set(train, "train"), _read_set(test, "test"), test)


def labelled(value: Any, name: str, *, missing: bool = False) -> tuple[Inputs, Tensor]:
    """Read one set of labelled inputs, such as the references of a trace.

    Parameters
    ----------
    value
        A pair (x, y), a `Dataset`, a `DataLoader`, or any iterable of (x, y) batches. A memory-mapped
        array stays in its file, and data sets and batches are copied to a temporary one.
    name
        What errors call the set.
    missing
        Whether inputs in memory may hold NaN for a missing value.

    Returns
    -------
    tuple
        The inputs, as a tensor or as `Rows`, and their class indices on the CPU.

    Raises
    ------
    AdvgeomError
        If `value` has none of these forms, or its inputs are integers whose scale is in doubt.
    """
    if _in_memory(value):
        x = as_inputs(value[0], f"{name} x", missing=missing)
        return x, as_labels(value[1], len(x), name=f"{name} y").cpu()
    found = _read_set(value, name)
    if found.unscaled_bytes:
        raise AdvgeomError(
            f"{name} is uint8 but not shaped like images, so it may or may not hold pixels. "
            "Convert it to floating point, on the scale that the model takes."
        )
    return found.x, found.y.cpu()


def _read_set(value: Any, name: str) -> LabelledSet:
    if _in_memory(value):
        return LabelledSet.from_arrays(value[0], value[1], name)
    if _is_pair(value):
        return _read_on_disk(value[0], value[1], name)
    if isinstance(value, str | Tensor | np.ndarray) or not (
        _is_indexed(value) or isinstance(value, Iterable)
    ):
        raise AdvgeomError(
            f"{name} is a {type(value).__name__}, but must be a pair (x, y), a Dataset or a DataLoader."
        )
    with torch.random.fork_rng([]), progress(f"Reading {name}", None):
        torch.default_generator.manual_seed(0)
        return _copy_to_disk(value, name)


def _is_pair(value: Any) -> bool:
    """Tell (inputs, labels) from two batches or two data sets."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    x, y = value
    if isinstance(x, tuple | list):  # Plain numbers in lists.
        return hasattr(y, "__array__") or (isinstance(y, tuple | list) and all(map(np.isscalar, y)))
    return isinstance(x, Rows) or hasattr(x, "__array__")


def _in_memory(value: Any) -> bool:
    """Tell whether `value` is a pair (x, y) whose inputs are not left in a file."""
    return _is_pair(value) and not isinstance(value[0], np.memmap | Rows)


def _read_on_disk(x: Any, y: Any, name: str) -> LabelledSet:
    """Wrap a memory-mapped array so that its rows are converted only when they are read."""
    labels = as_labels(y, len(x), name=f"{name} y").cpu()
    if isinstance(x, Rows):
        return LabelledSet(x, labels)
    first = as_tensor(x[:1], f"{name} x")
    like = as_features(first, f"{name} x")[:0]
    inputs = Rows(lambda rows: as_features(x[rows], f"{name} x"), torch.arange(len(x)), like)
    return LabelledSet.stored_as(first, inputs, labels)


def _with_class_names(train: LabelledSet, test: LabelledSet, source: Any) -> Data:
    """Join two splits under the class names that torchvision's data sets carry, also inside a loader."""
    while hasattr(source, "dataset"):
        source = source.dataset
    names = getattr(source, "classes", None)
    if not isinstance(names, list | tuple) or getattr(source, "target_transform", None):
        return from_splits(train, test)
    data = from_splits(train, test, classes=names)
    if hasattr(source, "find_classes") and list(names) == sorted(names):  # An ImageFolder.
        return replace(data, numbered=False, doubts=Doubts(class_order=True))
    return data


class _RowFile:
    """A temporary file of equally shaped inputs. It is deleted when nothing refers to it any more."""

    def __init__(self, like: Tensor) -> None:
        self.like = like[:0].clone()
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.lock = threading.Lock()
        weakref.finalize(self, self.file.close)

    def append(self, x: Tensor) -> None:
        self.file.write(self._bytes(x.to(self.like)))

    def read(self, rows: list[int]) -> Tensor:
        values = self.like.new_empty(len(rows), *self.like.shape[1:])
        with self.lock:
            for row, target in zip(rows, self._bytes(values), strict=True):
                self.file.seek(row * len(target))
                self.file.readinto(target)
        return values

    @staticmethod
    def _bytes(x: Tensor) -> Any:
        return x.contiguous().view(-1).view(torch.uint8).view(len(x), -1).numpy()


def _copy_to_disk(source: Any, name: str) -> LabelledSet:
    """Read a data set or its batches once, into a temporary file.

    Every later pass then sees the same values, whatever the source shuffles or augments.
    """
    file, first, notes = None, torch.empty(0), tuple[str, ...]()
    labels: list[int] = []
    for stored, y, note in _batches(source, name):
        x = as_features(stored, f"{name} x").cpu()
        if file is None:
            _require_disk_space(source, x, name)
            file = _RowFile(x)
            first = stored[:0]
            notes = (note,) if note else ()
        elif x.shape[1:] != file.like.shape[1:]:
            raise AdvgeomError(
                f"Input {len(labels)} of {name} has shape {tuple(x.shape[1:])}, and those before it "
                f"{tuple(file.like.shape[1:])}. Give all inputs one shape."
            )
        file.append(x)
        labels += as_labels(y, len(x), name=f"{name} y").tolist()
    if file is None:
        raise AdvgeomError(f"{name} is empty, or is an iterator that has been read already. Pass a new one.")
    inputs = Rows(file.read, torch.arange(len(labels)), file.like)
    found = LabelledSet.stored_as(first, inputs, torch.tensor(labels))
    return replace(found, notes=notes + found.notes)


def _require_disk_space(source: Any, batch: Tensor, name: str) -> None:
    rows = getattr(source, "sampler", source)  # A loader's own length counts batches.
    if not isinstance(rows, Sized):
        return
    folder = tempfile.gettempdir()
    needed = len(rows) * batch[0].nbytes
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise AdvgeomError(
            f"A copy of {name} needs {needed / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB free. "
            "Pass a Subset, set TMPDIR to a larger disk, or name an image folder, which is not copied."
        )


def _batches(source: Any, name: str) -> Iterator[tuple[Tensor, Tensor, str | None]]:
    """Yield each batch's inputs as they are stored, its labels, and a note on how they were picked out."""
    indexed = _is_indexed(source)
    one_at_a_time = indexed or isinstance(source, Dataset)
    if indexed:
        source = map(source.__getitem__, range(len(source)))
    elif isinstance(source, DataLoader) and _only_shuffles(source):
        # Its data set's own order is what gives the indices in a result their meaning.
        options = ("batch_size", "num_workers", "collate_fn", "worker_init_fn")
        source = DataLoader(source.dataset, **{option: getattr(source, option) for option in options})
    for item in source:
        inputs, labels, note = _unpack(item, name)
        x = as_tensor(_image_as_array(inputs), f"{name} x")
        y = as_tensor(labels, f"{name} y")
        if y.ndim == 0 or (one_at_a_time and y.shape == (1,)):  # One input, and not a batch.
            x, y = x[None], y.reshape(1)
        elif indexed:
            raise AdvgeomError(
                f"{name} has a label of shape {tuple(y.shape)}. Give each input one class index."
            )
        if len(x):
            yield x, y, note


def _unpack(item: Any, name: str) -> tuple[Any, Any, str | None]:
    """Pick the input and the label out of an item, with a note if it holds more than those."""
    if isinstance(item, Mapping):
        keys = [next((key for key in known if key in item), None) for known in (INPUT_KEYS, LABEL_KEYS)]
        if None not in keys:
            note = f"Of each item, {keys[0]!r} is the input and {keys[1]!r} the label. The rest is ignored."
            return item[keys[0]], item[keys[1]], note if len(item) > 2 else None
    elif isinstance(item, tuple | list) and len(item) >= 2:
        if not all(map(_is_text, item[2:])):
            raise AdvgeomError(
                f"{name} yields {len(item)} values at a time, and it is ambiguous which is the label and "
                "what the model needs. Make it yield (input, label) pairs."
            )
        note = "Each item is read as (input, label), and the text after those is ignored."
        return item[0], item[1], note if len(item) > 2 else None
    raise AdvgeomError(f"{name} yields a {type(item).__name__}. Make it yield (input, label) pairs.")


def _is_text(value: Any) -> bool:
    """Tell whether this is a text or a path, or a batch of them, and so cannot be a class index."""
    if isinstance(value, tuple | list):
        return all(map(_is_text, value))
    return isinstance(value, str | PathLike)


def _is_indexed(source: Any) -> bool:
    """Tell whether this is a map-style data set, which need not subclass `Dataset`."""
    iterated = isinstance(source, IterableDataset if isinstance(source, Dataset) else Iterable)
    return isinstance(source, Sized) and hasattr(source, "__getitem__") and not iterated


def _image_as_array(value: Any) -> Any:
    """Turn a Pillow image into a gray or RGB array, and leave anything else as it is."""
    if not isinstance(value, Image.Image):
        return value
    is_gray = value.mode in ("L", "F") or value.mode.startswith("I")
    return np.array(value if is_gray else value.convert("RGB"))


def _only_shuffles(loader: DataLoader) -> bool:
    """Tell whether a loader yields its whole data set once, in random order."""
    sampler = loader.sampler
    return (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and isinstance(loader.dataset, Sized)
        and len(sampler) == len(loader.dataset)
    )
