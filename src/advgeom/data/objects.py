"""Reading labelled inputs from Python objects: arrays, a `Dataset`, a `DataLoader` or batches."""

import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, Subset

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.rows import Inputs, Rows
from advgeom.core.validation import as_inputs, as_labels, as_tensor
from advgeom.data.arrays import LabelledSet, as_features, count_values, require_memory
from advgeom.data.dataset import PARTS, Data, Doubts, from_splits
from advgeom.data.frames import is_frame
from advgeom.data.labels import numbered_labels
from advgeom.data.numerals import class_name
from advgeom.data.origins import Origins, without_location
from advgeom.data.roles import Reading
from advgeom.models.margins import label_set_indices

INPUT_KEYS = ("pixel_values", "image", "img", "input", "x")  # Of a dict item, in order of preference.
LABEL_KEYS = ("label", "labels", "target", "y")
FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,4}$")  # Other text beside a label may be private, and names nothing.


def read_objects(source: Any, reading: Reading) -> Data:
    """Make a data set from four arrays, from (train, test), or from one set that is then split.

    Labels in arrays may be text, and for an estimator negative numbers.
    """
    listed = isinstance(source, tuple | list)
    if listed and len(source) == len(PARTS) and not all(map(_is_pair, source)):
        sets = [source[:2], source[2:]]
    else:
        sets = list(source) if listed and len(source) == 2 and not _is_pair(source) else [source]
    require_memory(sum(count_values(part[0]) for part in sets if _in_memory(part)), "The inputs")
    if reading.multi_label:
        return from_splits(*_read_splits(list(map(_with_label_sets, sets))))
    if not all(map(_is_pair, sets)) or not any(_are_names(y, reading.mixed) for _, y in sets):
        return _with_class_names(*_read_splits(sets), sets[-1])
    texts = [[class_name(str(label)) or str(label) for label in np.ravel(y).tolist()] for _, y in sets]
    indices, classes = numbered_labels(texts)
    splits = _read_splits([(x, y) for (x, _), y in zip(sets, indices, strict=True)])
    data = from_splits(*splits, classes=classes)
    return replace(data, numbered=False, doubts=replace(data.doubts, class_order=True))


def _read_splits(sets: list[Any]) -> tuple[LabelledSet, LabelledSet]:
    if len(sets) == 1:
        return _read_set(sets[0], "data").split()
    return _read_set(sets[0], "train"), _read_set(sets[1], "test")


def _with_label_sets(value: Any) -> Any:
    """Replace each row of zeros and ones in a multi-label set by the number of its set of labels."""
    if _is_pair(value):
        return value[0], label_set_indices(value[1])

    def numbered(yielded: Any) -> tuple[Any, Tensor]:
        item = _unpack(yielded, "data")
        rows = as_tensor(item.labels, "y")
        return item.inputs, label_set_indices(torch.atleast_2d(rows)).reshape(rows.shape[:-1])

    if _is_indexed(value):
        return (numbered(value[row]) for row in range(len(value)))
    return map(numbered, _in_known_order(value)[0])


def _are_names(labels: Any, signed: bool) -> bool:
    """Tell whether labels are text, or with `signed` whole numbers of which some are negative."""
    values = np.asarray(labels.detach().cpu().float() if isinstance(labels, Tensor) else labels)
    if values.dtype.kind in "OU":
        return all(isinstance(label, str) for label in values.ravel().tolist())
    return signed and values.dtype.kind in "if" and bool((values < 0).any() and (values % 1 == 0).all())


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
        x = as_inputs(_as_numbers(value[0], name), f"{name} x", missing=missing)
        return x, as_labels(value[1], len(x), name=f"{name} y").cpu()
    found = _read_set(value, name)
    if found.unscaled_bytes:
        raise AdvgeomError(
            f"{name} is uint8 but not shaped like images, so it may or may not hold pixels. "
            "Convert it to floating point, on the scale that the model takes."
        )
    return found.x, found.y.cpu()


def _as_numbers(x: Any, name: str) -> Any:
    """Convert a DataFrame of whole numbers, truth values and fractions to one array. Leave all else alone."""
    if not is_frame(x):
        return x
    if text := [key for key, dtype in x.dtypes.items() if dtype.kind not in "biuf"]:
        raise AdvgeomError(
            f"{name} has no plain numbers under {text[0]!r}. Encode it with a schema's encode."
        )
    return x.to_numpy(np.float32 if (x.dtypes == np.float32).all() else np.float64, na_value=np.nan)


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
    paths: list[str] = []
    ordered, places = _in_known_order(source)
    for stored, y, item in _batches(ordered, name):
        x = as_features(stored, f"{name} x").cpu()
        if file is None:
            _require_disk_space(source, x, name)
            file = _RowFile(x)
            first = stored[:0]
            notes = (item.note,) if item.note else ()
        elif x.shape[1:] != file.like.shape[1:]:
            raise AdvgeomError(
                f"Input {len(labels)} of {name} has shape {tuple(x.shape[1:])}, and those before it "
                f"{tuple(file.like.shape[1:])}. Give all inputs one shape."
            )
        file.append(x)
        labels += as_labels(y, len(x), name=f"{name} y").tolist()
        paths += filter(FILE_NAME.search, map(str, item.names))
    if file is None:
        raise AdvgeomError(f"{name} is empty, or is an iterator that has been read already. Pass a new one.")
    inputs = Rows(file.read, torch.arange(len(labels)), file.like)
    found = LabelledSet.stored_as(first, inputs, torch.tensor(labels))
    origins = Origins.named(map(without_location, paths)) if paths else _origins(source, places)
    is_whole = origins is not None and len(origins) == len(labels)  # A loader may drop or add inputs.
    return replace(found, notes=notes + found.notes, origins=origins if is_whole else None)


def _in_known_order(source: Any) -> tuple[Any, list[int] | None]:
    """Give what to read, and the index in its data set of each input that it will yield, if there is one."""
    if _is_indexed(source):
        return source, list(range(len(source)))
    if not isinstance(source, DataLoader) or not _is_indexed(source.dataset):
        return source, None
    options = {name: getattr(source, name) for name in ("num_workers", "collate_fn", "worker_init_fn")}
    if _only_shuffles(
        source
    ):  # Its data set's own order is what gives the indices in a result their meaning.
        source = DataLoader(source.dataset, source.batch_size, **options)
    if type(source) is not DataLoader or source.batch_sampler is None:
        return source, None
    batches = [list(batch) for batch in source.batch_sampler]
    places = [place for batch in batches for place in batch]
    are_indices = all(isinstance(place, int | np.integer | Tensor) for place in places)
    return DataLoader(source.dataset, batch_sampler=batches, **options), list(
        map(int, places)
    ) if are_indices else None


def _origins(source: Any, places: list[int] | None) -> Origins | None:
    """Name inputs by their files if a data set lists those, and else by their indices before any `Subset`."""
    if places is None:
        return None
    dataset: Any = source.dataset if isinstance(source, DataLoader) else source
    while isinstance(dataset, Subset):
        places = [int(dataset.indices[place]) for place in places]
        dataset = dataset.dataset
    if not (hasattr(dataset, "find_classes") and len(getattr(dataset, "samples", ())) == len(dataset)):
        return None if places == list(range(len(dataset))) else Origins("item ", np.array(places))
    root = PurePath(getattr(dataset, "root", ""))
    files = (PurePath(dataset.samples[place][0]) for place in places)  # As an ImageFolder keeps them.
    inside = (file.relative_to(root.parent) if file.is_relative_to(root) else file for file in files)
    return Origins.named(without_location(file.as_posix()) for file in inside)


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


@dataclass(frozen=True)
class _Item:
    """What a data set yields for one input or one batch, with a note on how that was picked out."""

    inputs: Any
    labels: Any
    note: str | None = None
    names: Sequence[str] = ()


def _batches(source: Any, name: str) -> Iterator[tuple[Tensor, Tensor, _Item]]:
    """Yield each batch's inputs as they are stored, its labels, and the item that held them."""
    indexed = _is_indexed(source)
    one_at_a_time = indexed or isinstance(source, Dataset)
    if indexed:
        source = map(source.__getitem__, range(len(source)))
    for yielded in source:
        item = _unpack(yielded, name)
        x = as_tensor(_image_as_array(item.inputs), f"{name} x")
        y = as_tensor(item.labels, f"{name} y")
        if y.ndim == 0 or (one_at_a_time and y.shape == (1,)):  # One input, and not a batch.
            x, y = x[None], y.reshape(1)
        elif indexed:
            raise AdvgeomError(
                f"{name} has a label of shape {tuple(y.shape)}. Give each input one class index."
            )
        if len(x):
            yield x, y, item


def _unpack(item: Any, name: str) -> _Item:
    """Pick the input and the label out of an item, with a note if it holds more than those."""
    if isinstance(item, Mapping):
        keys = [next((key for key in known if key in item), None) for known in (INPUT_KEYS, LABEL_KEYS)]
        if None not in keys:
            note = f"Of each item, {keys[0]!r} is the input and {keys[1]!r} the label. The rest is ignored."
            return _Item(item[keys[0]], item[keys[1]], note if len(item) > 2 else None)
    elif isinstance(item, tuple | list) and len(item) >= 2:
        if not all(map(_is_text, item[2:])):
            raise AdvgeomError(
                f"{name} yields {len(item)} values at a time, and it is ambiguous which is the label and "
                "what the model needs. Make it yield (input, label) pairs."
            )
        if len(item) == 2:
            return _Item(*item)
        note = "Each item is read as (input, label), and the text after those is ignored."
        return _Item(item[0], item[1], note, item[2] if isinstance(item[2], tuple | list) else [item[2]])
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
