"""Hashes of Python values that change whenever their data, settings, weights or code do."""

import ctypes
import dis
import hashlib
import inspect
import logging
import sys
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property
from pathlib import PurePath
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from advgeom.core import rows
from advgeom.core.private_api import belongs_to_compiler
from advgeom.core.storage import fingerprint
from advgeom.runtime.sources import PACKAGE, is_users, source_hashes

# Values of these types are described in full by their repr.
PLAIN = (type(None), int, float, complex, str, bytes, range, slice, Enum, PurePath, np.generic, torch.dtype)
# How many objects deep to follow attributes. Settings lie nearer, and libraries' internals go on and on.
MAX_DEPTH = 10
# Slots that hold no setting. The last is an address inside a partial function.
SPECIAL_SLOTS = ("__dict__", "__weakref__", "__vectorcalloffset__")
# What every nn.Module holds. Its weights, children and hooks are read apart from this.
MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))


def digest(*values: Any) -> str:
    """Return the SHA-256 of numbers, text, tensors, code, and containers or objects that hold those."""
    inventory = Inventory(values)
    return hashlib.sha256(repr((inventory.variables, inventory.sources())).encode()).hexdigest()


@cache
def installation() -> str:
    """Hash advgeom's own source and the versions of the libraries that compute."""
    sources = [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(PACKAGE.rglob("*.py"))]
    return digest(sources, str(torch.__version__), np.__version__)


class Inventory:
    """A description of everything that a value holds or refers to.

    Containers are described by their items, objects by their attributes, and functions by their code and
    closure. For the user's own functions and classes, the global variables that they read count too.

    Parameters
    ----------
    root
        The value to describe.
    earlier
        An inventory of the same value, whose hashes of parameters are taken over to save time.

    Attributes
    ----------
    variables
        One line for each variable that was reached, with its path from the root and its value. No line
        holds an address, so the lines of equal values are equal in every process.
    modules, tensors
        The networks, with all their parts, and the tensors that were reached.
    """

    def __init__(self, root: Any, earlier: "Inventory | None" = None) -> None:
        self.variables: list[str] = []
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self._parameter_hashes: dict[int, str] = earlier._parameter_hashes if earlier else {}
        self._namespaces: list[Mapping[str, Any]] = []
        # Each object is held along with its path, so that no other object can get its id.
        self._paths: dict[int, tuple[str, Any]] = {}
        self._pending: deque[tuple[str, Any, int]] = deque()

        self.variables.append(self._describe(root, "", depth=0))
        while self._pending:
            path, holder, depth = self._pending.popleft()
            for name, value in self._variables_of(holder):
                self.variables.append(f"{path}.{name}={self._describe(value, f'{path}.{name}', depth)}")

    def sources(self) -> list[str]:
        """Hash the source files of the user's code that was reached, and of what those files import."""
        return source_hashes(self._namespaces)

    def _describe(self, value: Any, path: str, depth: int, enclosing: tuple[int, ...] = ()) -> str:
        """Describe data in full. Any other object is only named here, and its variables are listed later."""
        match value:
            case _ if isinstance(value, PLAIN):
                return repr(value)
            case Tensor():
                return self._describe_tensor(value)
            case np.ndarray() if not value.dtype.hasobject:
                return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
            case rows.Rows():
                return repr([_hash_tensor(block) for block in rows.blocks(value)])
            case torch.device():
                return value.type  # Each worker has a GPU of another number.
            case set() | frozenset():
                return repr(sorted(map(digest, value)))
            case Mapping():
                items = [part for pair in value.items() for part in pair]
            case list() | tuple() | deque():
                items = list(value)
            case np.ndarray():
                items = [value.tolist()]
            case CodeType():
                items = [value.co_code, value.co_consts, value.co_names]
            case _:
                return self._name_object(value, path, depth)
        if id(value) in enclosing:
            return "a cycle"
        enclosing = (*enclosing, id(value))
        texts = [self._describe(item, f"{path}[{i}]", depth, enclosing) for i, item in enumerate(items)]
        return f"{type(value).__name__}({','.join(texts)})"

    def _describe_tensor(self, tensor: Tensor) -> str:
        self.tensors.append(tensor)
        if not isinstance(tensor, nn.Parameter):
            return _hash_tensor(tensor)
        if id(tensor) not in self._parameter_hashes:
            self._parameter_hashes[id(tensor)] = _hash_tensor(tensor)
        return self._parameter_hashes[id(tensor)]

    def _name_object(self, value: Any, path: str, depth: int) -> str:
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type) and not is_users(value):
            return f"{value.__module__}.{value.__qualname__}"
        if id(value) in self._paths:
            return f"the same as {self._paths[id(value)][0]}"
        depth = 0 if isinstance(value, nn.Module | FunctionType | type) else depth + 1
        if depth <= MAX_DEPTH and not _is_machinery(value):
            self._paths[id(value)] = path, value
            self._pending.append((path, value, depth))
        named = value if isinstance(value, type) or inspect.isroutine(value) else type(value)
        return str(getattr(named, "__qualname__", ""))

    def _variables_of(self, holder: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(holder, FunctionType):
            yield from _function_variables(holder)
            if is_users(holder):
                self._namespaces.append(holder.__globals__)
                yield from _globals_read(holder)
        elif isinstance(holder, type):
            self._namespaces.append(getattr(sys.modules.get(holder.__module__), "__dict__", {}))
            yield from _class_variables(holder)
        elif isinstance(holder, nn.Module):
            self.modules.append(holder)
            yield from _module_variables(holder)
        else:
            yield from _attributes(holder)


def _is_machinery(value: Any) -> bool:
    """Tell whether an object is a logger, a C library or part of torch's compilers.

    The state of those differs between runs.
    """
    of_compiler = belongs_to_compiler(value) and not isinstance(value, nn.Module)
    return of_compiler or isinstance(value, logging.Logger | ctypes.CDLL | fx.Graph)


def _hash_tensor(tensor: Tensor) -> str:
    with suppress(RuntimeError, TypeError):
        return fingerprint({"": tensor.dequantize() if tensor.is_quantized else tensor.to_dense()})
    return uuid.uuid4().hex  # Values that cannot be read match nothing.


def _attributes(holder: Any) -> Iterator[tuple[str, Any]]:
    """Yield an object's class and attributes. Slots cover partial functions and bound methods too."""
    kind = type(holder)
    yield "__class__", kind
    for name, value in list(getattr(holder, "__dict__", {}).items()):
        if not isinstance(getattr(kind, str(name), None), cached_property):
            yield name, value
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType) and name not in SPECIAL_SLOTS:
                with suppress(AttributeError):  # The slot is empty.
                    yield name, member.__get__(holder)
    # Compiled objects, such as decision trees and boosters, show their contents only this way.
    if kind.__getstate__ is not object.__getstate__ and not (isinstance(holder, nn.Module) or is_users(kind)):
        with suppress(Exception):  # Many objects refuse, each with an error of its own.
            yield "__getstate__", holder.__getstate__()


def own_weights(module: nn.Module) -> dict[str, Any]:
    """Return a module's parameters and buffers without its children's. Packed weights count as well."""
    weights: dict[str, Any] = dict(module.named_parameters(recurse=False))
    weights.update(module.named_buffers(recurse=False))
    if next(module.children(), None) is None:
        weights.update(module.state_dict(keep_vars=True))
    return weights


def _module_variables(module: nn.Module) -> Iterator[tuple[str, Any]]:
    yield from own_weights(module).items()
    # Unlike named_children, this lists a child under each of its names, as in Sequential(act, fc, act).
    for name, part in module.named_modules(remove_duplicate=False):
        if name and "." not in name:
            yield name, part
    for name, value in _attributes(module):
        if name not in MODULE_BOOKKEEPING and not name.startswith("_torchdynamo"):  # That one is an address.
            yield name, value
        elif name.endswith("_hooks") and value:
            yield name, list(value.values())  # The keys come from a counter of the whole process.
    if isinstance(module, torch.jit.ScriptModule):
        with suppress(AttributeError, RuntimeError):  # A container has no code of its own.
            yield "operations", [node.kind() for node in module.graph.nodes()]


def _class_variables(kind: type) -> Iterator[tuple[str, Any]]:
    yield "__bases__", kind.__bases__
    for name, value in vars(kind).items():
        if isinstance(value, FunctionType) or not name.startswith("__"):
            yield name, value


def _function_variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    yield "__code__", function.__code__
    yield "__defaults__", (function.__defaults__, function.__kwdefaults__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has not been assigned yet.
            yield name, cell.cell_contents


def _globals_read(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the global variables that a function reads, also through a module as in `settings.LIMIT`."""
    instructions = list(_instructions(function.__code__))
    attributes = sorted({step.argval for step in instructions if step.opcode in dis.hasname})
    found = {}
    for step in instructions:
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
            found[step.argval] = function.__globals__[step.argval]
        elif step.opname == "IMPORT_NAME":
            found[f"import {step.argval}"] = sys.modules.get(step.argval)
    pending = deque(found.items())
    opened = set()
    while pending:
        name, value = pending.popleft()
        yield name, value
        if isinstance(value, ModuleType) and value not in opened and is_users(value):
            opened.add(value)
            pending += [(f"{name}.{key}", vars(value)[key]) for key in attributes if key in vars(value)]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield a function's instructions, with those of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
