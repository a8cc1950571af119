"""Names for work that change whenever its outcome could: with the weights, code, data or settings."""

import hashlib
import logging
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, cached_property, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advgeom.core import rows
from advgeom.core.storage import fingerprint

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, Enum, np.generic, torch.dtype)
PACKAGE = Path(__file__).parents[1]
LIBRARIES = (f"{PACKAGE}/", f"{Path(torch.__file__).parent}/")  # `installation` stands for their code
DEPTH = 20  # of nested values; an attribute takes two


def digest(*values: Any) -> str:
    """SHA-256 of numbers, text, tensors, code, and containers or dataclasses of those."""
    return hashlib.sha256(_text(values, ()).encode()).hexdigest()


@cache
def installation() -> str:
    """This package's source, and the versions of the libraries that compute."""
    sources = [_source(str(path)) for path in sorted(PACKAGE.rglob("*.py"))]
    return digest(sources, str(torch.__version__), np.__version__)


def _text(value: Any, within: tuple[int, ...]) -> str:
    if isinstance(value, PLAIN):
        return repr(value)
    if id(value) in within:
        return "a cycle"
    parts = _parts(value, deep=len(within) < DEPTH)
    return f"{type(value).__name__}({','.join(_text(part, (*within, id(value))) for part in parts)})"


def _parts(value: Any, deep: bool) -> Any:
    """What makes up a value. Unless `deep`, an unknown kind counts only for its own numbers and tensors."""
    match value:
        case Tensor():
            with suppress(RuntimeError, TypeError):
                return [fingerprint({"": value.dequantize() if value.is_quantized else value.to_dense()})]
            return [uuid.uuid4().hex]  # values that cannot be read match nothing
        case ModuleType():
            return [value.__name__]
        case logging.Logger():  # it leads to every other logger of the process
            return []
        case np.ndarray() if not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        case rows.Rows():
            return [rows.digest(value)]
        case torch.device():
            return [value.type]
        case Mapping():
            return list(value.items())
        case list() | tuple():
            return value
        case set() | frozenset():
            return sorted(map(digest, value))
        case CodeType() if not value.co_filename.startswith(LIBRARIES):
            return value.co_code, value.co_consts, value.co_names, _source(value.co_filename)
        case CodeType():
            return [value.co_qualname]
        case FunctionType():
            return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__
        case CellType():
            with suppress(ValueError):  # it is empty
                return [value.cell_contents]
        case partial():
            return value.func, value.args, value.keywords
        case nn.Module():
            return [type(part) for part in value.modules()], value.state_dict()
        case type():
            members = (member for kind in value.__mro__ for member in vars(kind).values())
            return value.__qualname__, [m.__code__ for m in members if isinstance(m, FunctionType)]
    held = [
        (name, item)
        for name, item in getattr(value, "__dict__", {}).items()
        if not isinstance(getattr(type(value), name, None), cached_property)
    ]
    if is_dataclass(value):
        return type(value), {field.name: getattr(value, field.name, None) for field in fields(value)} | dict(
            held
        )
    return [(name, item) for name, item in held if deep or isinstance(item, (*PLAIN, Tensor))]


@cache
def _source(path: str) -> str:
    """Code that was typed into a notebook or a terminal has no file."""
    with suppress(OSError):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    return ""
