"""Reading a checkpoint file without running any code in it.

A `torch.save` file is a pickle, and training scripts put much beside the weights: options, paths, scores
and version numbers. Torch's restricted unpickler refuses all of those, because building an object can run
code. Here it is handed an inert placeholder for each such class or function, so that it reads the tensors
and nothing else is imported, built or called.
"""

import pickle
import pickletools
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import safetensors.torch
import torch

from advgeom.core.errors import AdvgeomError

# Before version 1.6, torch wrote a magic number, a format version, system details and then the content.
LEGACY_PICKLES = 4
# Protocol 2, which torch uses, writes these modules and types under the names that they had in Python 2.
PYTHON_2_NAMES = {"__builtin__": "builtins", "copy_reg": "copyreg", "long": "int", "unicode": "str"}


class _Placeholder:
    """Takes the place of a class or function that a checkpoint names, and ignores all that it is given.

    Each name gets its own subclass. Torch's unpickler adds items only to plain lists and mappings, so what
    may be a container becomes one of those. The rest stay hashable, because they may be a dict's keys.
    """

    def __new__(cls, *arguments: Any) -> Any:
        placeholder = super().__new__(cls)
        if cls.__name__ == "builtins.getattr":  # fetches a class method, which the pickle calls next
            return _Placeholder
        if cls.__name__ == "collections.deque":
            return []
        if arguments and cls.__name__ != "collections.defaultdict":
            return placeholder
        # A Counter is the one mapping whose `__setstate__` the unpickler looks up, so it accepts any state.
        mapping: Counter[Any] = Counter()
        vars(mapping).update(__setstate__=placeholder.__setstate__, placeholder=placeholder)
        return mapping

    def __setstate__(self, state: Any) -> None:
        """Discard the saved attributes."""


def read_checkpoint(path: Path) -> Any:
    """Read a safetensors file, or a file from `torch.save`, onto the CPU.

    Parameters
    ----------
    path
        The file. It is read as safetensors if its name ends so.

    Returns
    -------
    Any
        What was saved, with a placeholder for every object but tensors, containers, numbers and text.

    Raises
    ------
    AdvgeomError
        If the file is missing or damaged, or cannot be read without running code.
    """
    if not path.is_file():
        raise AdvgeomError(f"There is no file {path}. Check the path of --weights.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        placeholders: list[Any] = [(type(name, (_Placeholder,), {}), name) for name in _named_globals(path)]
        with torch.serialization.safe_globals([_Placeholder, *placeholders]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (
        safetensors.SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise AdvgeomError(
            f"{path} is damaged, or holds more than tensors and could run code when opened. "
            "Save model.state_dict() with safetensors or torch.save."
        ) from error


def unbuilt_objects(content: Any) -> Iterator[str]:
    """Name the class of each object in a checkpoint's `content` that a placeholder has replaced."""
    waiting, seen = [content], set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen:  # a container may hold itself
            continue
        seen.add(id(value))
        placeholder = getattr(value, "placeholder", value)
        if isinstance(placeholder, _Placeholder):
            yield type(placeholder).__name__
        elif isinstance(value, Mapping):
            waiting.extend(value.values())
        elif isinstance(value, list | tuple):
            waiting.extend(value)


def _named_globals(path: Path) -> set[str]:
    """List the classes and functions that a pickle names, from its opcodes alone.

    Those that torch itself allows may be among them: its unpickler prefers them to a placeholder.
    """
    if is_zipfile(path):
        return set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    with path.open("rb") as file:
        opcodes = [opcode for _ in range(LEGACY_PICKLES) for opcode in pickletools.genops(file)]
    pairs = (str(argument).split(" ") for opcode, argument, _ in opcodes if opcode.name == "GLOBAL")
    return {".".join(PYTHON_2_NAMES.get(part, part) for part in pair) for pair in pairs}
