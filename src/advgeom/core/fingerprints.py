"""Names for work that change whenever its outcome could: with the weights, code, data or settings."""

import hashlib
import logging
import sys
import uuid
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, cached_property, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from advgeom.core import rows
from advgeom.core.model import Model, borrowed, owner, placement
from advgeom.core.storage import fingerprint

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, Enum, np.generic, torch.dtype)
PACKAGE = Path(__file__).parents[1]
LIBRARIES = (f"{PACKAGE}/", f"{Path(torch.__file__).parent}/")  # `installation` stands for their code
DEPTH = 20  # of nested values; an attribute takes two
MODULE_STATE = frozenset(vars(nn.Module()))


def digest(*values: Any) -> str:
    """SHA-256 of numbers, text, tensors, code, and containers or dataclasses of those."""
    return hashlib.sha256(_text(values, ()).encode()).hexdigest()


@cache
def installation() -> str:
    """This package's source, and the versions of the libraries that compute."""
    sources = [_source(str(path)) for path in sorted(PACKAGE.rglob("*.py"))]
    return digest(sources, str(torch.__version__), np.__version__)


def identify(model: Model, sample: Tensor) -> str:
    """What `model` holds, and what it does with `sample`.

    That is the weights and attributes of every module that it has or calls; each operation of a pass with
    its constants, which finds weights in closures too; the code that issues them; the output; and on the
    CPU, where it is repeatable, the gradient. An attribute that changes with every pass does not count.
    """
    x = sample[:2].to(*placement(model, sample))
    modules = dict.fromkeys(owner(model).modules())
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with borrowed(model), eager, warnings.catch_warnings(action="ignore"):
        with register_module_forward_pre_hook(lambda part, _: modules.update(dict.fromkeys(part.modules()))):
            model(x.clone())  # also fills whatever the model caches
        before = _attributes(model, modules)
        with _Recorder() as recorder:
            output = model(x.clone())
        steady = [text for text in _attributes(model, modules) if text in before]
        gradient = _gradient(model, x) if x.is_cpu else None
    held = [w for part in modules for w in (*part.parameters(recurse=False), *part.buffers(recurse=False))]
    held += owner(model).state_dict(keep_vars=True).values()  # with packed weights and extra state
    weights = [recorder.name(w) if isinstance(w, Tensor) else w for w in held]
    kinds = [type(part) for part in modules]
    return digest(kinds, weights, steady, recorder.steps, list(recorder.code), output, gradient, x.device)


class _Recorder(TorchFunctionMode):
    """Notes each operation, the values of tensors that no operation made, and the code on the stack."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[str] = []
        self.code: dict[CodeType, None] = {}
        self.names: dict[int, str] = {}
        self.held: list[Tensor] = []  # so that no id is reused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code is not identify.__code__:
            self.code[frame.f_code], frame = None, frame.f_back
        given = [self.name(v) if isinstance(v, Tensor) else v for v in tree_leaves((args, kwargs))]
        self.steps.append(digest(getattr(func, "__name__", None), given))
        result = func(*args, **(kwargs or {}))
        for place, value in enumerate(tree_leaves(result)):
            if isinstance(value, Tensor):
                self.name(value, f"{len(self.steps)}.{place}")
        return result

    def name(self, tensor: Tensor, name: str | None = None) -> str:
        if id(tensor) not in self.names:
            self.names[id(tensor)] = name or digest(tensor)
            self.held.append(tensor)
        return self.names[id(tensor)]


def _attributes(model: Model, modules: Mapping[nn.Module, None]) -> dict[str, None]:
    """Those of the modules, and the variables that a plain function takes from around it."""
    scopes: list[Mapping[str, Any]] = [vars(part) for part in modules]
    if isinstance(model, FunctionType):
        scopes.append(dict(zip(model.__code__.co_freevars, model.__closure__ or (), strict=True)))
        scopes.append({name: model.__globals__.get(name) for name in model.__code__.co_names})
    return {
        digest(place, name, value): None
        for place, scope in enumerate(scopes)
        for name, value in sorted(scope.items())
        if name not in MODULE_STATE
    }


def _gradient(model: Model, x: Tensor) -> Tensor | None:
    with suppress(Exception), torch.enable_grad():  # any model may be here, also one without a gradient
        outputs = tree_leaves(model((x := x.clone().requires_grad_()).clone()))
        output = next(value for value in outputs if getattr(value, "requires_grad", False))
        return torch.autograd.grad((output * torch.rand_like(output)).sum(), x)[0]
    return None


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
