"""Folding batch norms into the convolutions before them, in whatever way a module's `forward` is written.

Each module is traced by `torch.fx` alone, with its parts as single steps. So one that cannot be traced, such
as one that branches on a value, stays as it is and costs the others nothing, and every part that is not
folded is still called and can be hooked.
"""

import copy
import inspect
import operator
import sys
import traceback
import weakref
from collections.abc import Collection
from functools import partial, partialmethod
from typing import Any

import torch
from torch import fx, nn

from advgeom.core.seeding import generator_states
from advgeom.models.convolution import FixedConvolution

IN_PLACE = "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul", "iand", "ior", "ixor"


def fold_batch_norms(module: nn.Module, kept: Collection[nn.Module], *, coarse: bool) -> None:
    """Give a module a `forward` with one `FixedConvolution` in place of each convolution and its batch norm.

    The batch norm must be the very next step and the only reader of the convolution's result, so that nothing
    can see or change the value between them. The parts in `kept` are called as before. All parts stay in
    place, for any other caller.
    """
    parts = list(module.children())
    if not (any(map(FixedConvolution.suits, parts)) and any(map(_has_fixed_statistics, parts))):
        return
    if (graph := _traced(module)) is None:
        return
    folded = {}
    for node in graph.nodes:
        conv, norm = _part(module, node, kept), _part(module, node.next, kept)
        if FixedConvolution.suits(conv) and _has_fixed_statistics(norm) and list(node.users) == [node.next]:
            node.target = f"{node.name}_folded"
            folded[node.target] = FixedConvolution(conv, norm, coarse=coarse)
            node.next.replace_all_uses_with(node)
            graph.erase_node(node.next)
    code = graph.python_code("self")
    names = dict(code.globals)
    exec(code.src, names)
    # A weak reference, or the copied weights would wait for a full collection.
    vars(module).update(folded, forward=partial(names.pop("forward"), weakref.proxy(module)))


def _has_fixed_statistics(part: Any) -> bool:
    return type(part) is nn.BatchNorm2d and part.running_mean is not None and not part.training


def _part(module: nn.Module, node: fx.Node, kept: Collection[nn.Module]) -> Any:
    """Return the part that a node calls, or None if it calls none or that must be kept."""
    part = module.get_submodule(str(node.target)) if node.op == "call_module" else None
    return None if part in kept else part


def _traced(module: nn.Module) -> fx.Graph | None:
    """Return a module's steps, or None if a graph could miss something that its `forward` does.

    A graph holds no choice by optional arguments or by types, no random number from outside it, and no
    attribute that is set. The tracer sets one for each tensor that it takes as constant, so those are refused
    too.
    """
    forward = module.forward
    if not hasattr(inspect.unwrap(forward), "__code__") or len(inspect.signature(forward).parameters) != 1:
        return None
    tracer, stand_in, states = _Tracer(), copy.copy(module), generator_states()
    try:
        with torch.enable_grad():
            graph = tracer.trace(stand_in)
        before, now = vars(module), vars(stand_in)
        unchanged = before.keys() == now.keys() and all(now[name] is value for name, value in before.items())
        return graph if unchanged and generator_states() == states else None
    except Exception:  # any code may be here
        return None
    finally:  # both are left in reference cycles, which would keep the parts alive
        vars(tracer).clear()
        vars(stand_in).clear()


class _Value(fx.Proxy):
    """Records `a += b` as a write to `a`. The usual proxy records a sum, which an alias of `a` misses."""

    def _write(self, function: Any, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    def __getattr__(self, name: str) -> "_Attribute":
        return _Attribute(self, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Refuse the model's type tests, which ask for this. A tensor might take the other branch."""
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package == "torch" and frame.f_code is not torch.is_tensor.__code__:
                return type(self)  # The tracer itself is asking.
            if package not in sys.stdlib_module_names:
                break
        raise fx.proxy.TraceError("The step depends on a type.")


for _name in IN_PLACE:
    setattr(_Value, f"__{_name}__", partialmethod(_Value._write, getattr(operator, _name)))


class _Attribute(_Value, fx.proxy.Attribute):
    """An attribute of a value, such as its shape, which refuses type tests too."""


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        """Refuse a step under `no_grad` or autocast, or in a custom function, which a graph drops."""
        if not torch.is_grad_enabled() or any(map(torch.is_autocast_enabled, ("cpu", "cuda", "mps"))):
            raise fx.proxy.TraceError("The step runs in a mode of its own.")
        return _Value(node, self)
