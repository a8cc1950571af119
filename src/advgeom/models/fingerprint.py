"""Names for work that change whenever its outcome could: with the weights, code, data or settings."""

import sys
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from advgeom.models.borrowing import Model, borrowed, owner, placement
from advgeom.runtime.hashing import digest

MODULE_STATE = frozenset(vars(nn.Module()))


def fingerprint_model(model: Model, sample: Tensor) -> str:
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


def weights_hash(model: Model) -> str:
    """Return the SHA-256 of a model's parameters and buffers."""
    return digest(owner(model).state_dict())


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
        while frame.f_back and frame.f_code is not fingerprint_model.__code__:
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
