"""Running a model so that its gradient passes the steps that would cut it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from advgeom.attacks.bpda.discrete import TRIGGERS, Call, DiscreteSteps
from advgeom.attacks.bpda.graph import Graph, Notes, SavedValues
from advgeom.attacks.bpda.round_trips import RoundTrips
from advgeom.models.batches import out_of_memory

DETACH = "detach"
NO_GRAD = "no_grad"
NUMPY = "NumPy or Pillow"

DETACHING = frozenset({"detach", "data", "deepcopy"})
CONSTRUCTORS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "array_wrap"})
EXPORTS = frozenset({"numpy", "array", "tolist"})
WATCHED = TRIGGERS | DETACHING | CONSTRUCTORS | EXPORTS | {"set_grad_enabled", "unbind"}
QUERIES = frozenset({"shape", "size", "dim", "ndim", "numel", "dtype", "device"})
IN_PLACE_OPERATORS = frozenset(
    {"iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "iand", "ior", "ilshift", "irshift"}
)


class BridgedPass(NamedTuple):
    """What the model returned, and the names of the bridged cuts between its input and that output."""

    output: Any
    bridged: frozenset[str]


def run_with_bpda(model: Callable[[Tensor], Any], x: Tensor) -> BridgedPass:
    """Run a model with its own values, and with a gradient that passes the steps that cut it.

    This is backward pass differentiable approximation (Athalye, Carlini and Wagner 2018). A step g with
    g(x) ≈ a x + b keeps its value and gets the derivative a, as in the straight-through estimator (Bengio,
    Léonard and Courville 2013). The steps are found by watching the model's calls to torch, so those within
    TorchScript or a custom autograd function keep their own gradient.

    Parameters
    ----------
    model
        A module or function. It is called once, and gradients must be enabled.
    x
        Its input, which requires a gradient. The model may write to it if it is not a leaf.

    Returns
    -------
    BridgedPass
        The output, and the cuts on a path from `x` to a floating-point tensor in it: any of "rounding",
        "a threshold", "an integer cast", "detach", "no_grad" and "NumPy or Pillow".

    Examples
    --------
    >>> x = torch.tensor([0.3, 0.6], requires_grad=True)
    >>> output, bridged = run_with_bpda(lambda x: (4 * x).round() / 2, x)
    >>> torch.autograd.grad(output.sum(), x)[0], bridged
    (tensor([2., 2.]), frozenset({'rounding'}))
    """
    mode = _Bridging(model, x)
    outputs: list[Tensor] = []
    try:
        with mode.saved.recording(), mode:
            output = model(x)
        outputs = [tensor for tensor in _tensors(output, fields=True) if tensor.is_floating_point()]
        mode.admit(outputs)
        bridged = mode.graph.cuts_before(outputs)
        return BridgedPass(output, bridged | {NO_GRAD} if mode.hidden_block else bridged)
    finally:
        mode.release(outputs)


class _Bridging(TorchFunctionMode):
    """Keeps the graph where the model would drop it, and hands discrete steps to `DiscreteSteps`.

    Attributes
    ----------
    severed
        The floating-point tensors that would have no graph in a plain call.
    familiar
        The tensors that are known not to come from outside torch.
    no_grad
        Whether the model believes that it has switched gradients off.
    hidden_block
        Whether a `no_grad` block showed no operation, as when it holds only TorchScript.
    """

    def __init__(self, model: Callable[[Tensor], Any], x: Tensor) -> None:
        super().__init__()
        self.model = model
        self.graph = Graph(x)
        self.severed = Notes()
        self.familiar = Notes()
        self.discrete = DiscreteSteps(self.graph, self.severed)
        self.trips = RoundTrips()
        self.saved = SavedValues()
        self.no_grad = False
        self.block_is_empty = False
        self.hidden_block = False
        self.alert = False  # until the first cut, most operations need no attention

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, in_place = _identify(func)
        in_place = in_place or bool(kwargs.get("inplace"))
        target = args[0] if in_place and args else kwargs.get("out")
        if isinstance(target, Tensor):
            self.saved.protect(target)
        inference = torch.is_inference_mode_enabled()
        if name in QUERIES or not (self.alert or inference or name in WATCHED):
            return func(*args, **kwargs)
        call = Call(func, name, in_place, args, kwargs)
        if inference:
            self.alert = True
            with torch.inference_mode(False), torch.enable_grad():
                return self._follow(call, no_grad=True)
        if not torch.is_grad_enabled():  # within a custom autograd function, which has its own gradient
            return call.run()
        if name == "set_grad_enabled":
            return self._ignore_switch(*args)
        self.block_is_empty = False
        result = self._follow(call, self.no_grad)
        self.alert = self.alert or bool(
            self.graph.cuts or self.trips.departures or self.discrete.remainders.entries
        )
        return result

    def admit(self, tensors: list[Tensor]) -> None:
        """Connect each tensor that has just come from outside torch to the one that it was made from."""
        for tensor in tensors if self.trips.departures else ():
            if tensor in self.familiar or tensor.requires_grad or isinstance(tensor, nn.Parameter):
                continue
            self.familiar[tensor] = True
            if tensor.layout != torch.strided or tensor.is_complex() or self.discrete.follows(tensor):
                continue
            if (found := self.trips.guide(tensor)) is not None:
                self.discrete.attach(tensor, *found)
                self._sever(tensor)

    def release(self, outputs: list[Tensor]) -> None:
        """Take the graph from what the model has stored, such as a detached activation or a buffer."""
        returned = set(map(id, outputs))
        for tensor in self.severed.alive():
            if id(tensor) not in returned:
                with suppress(RuntimeError):  # torch cannot do this to a view
                    tensor.detach_()
        self.saved.by_storage.clear()

    def _ignore_switch(self, enabled: bool) -> None:
        """Leave gradients on, so that TorchScript and custom functions in the block record a graph too."""
        self.hidden_block = self.hidden_block or (enabled and self.block_is_empty)
        self.block_is_empty = not enabled
        self.no_grad = not enabled
        self.alert = True

    def _follow(self, call: Call, no_grad: bool) -> Any:
        tensors = list(_tensors(call.operands))
        self.admit(tensors)
        followed = [tensor for tensor in tensors if self.discrete.follows(tensor)]
        if call.name in EXPORTS:
            return self._export(call, followed)
        if not followed:
            result = _run_without_graph(call) if no_grad else _attempt(call, call.run)
        elif call.name == "requires_grad" and call.in_place:
            result = self._start_inner_graph(call)
        else:
            severed = no_grad or all(t in self.severed or not t.requires_grad for t in followed)
            result = self._run_followed(call, followed)
            for tensor in _tensors(call.args[0] if call.in_place else result):
                if no_grad:
                    self.graph.name(tensor, NO_GRAD)
                if severed and not any(tensor is old and old not in self.severed for old in followed):
                    self._sever(tensor)
        if self.trips.departures:
            self._note_origin(call, result)
        return result

    def _run_followed(self, call: Call, followed: list[Tensor]) -> Any:
        source = followed[0]
        if call.name == "unbind" and call.operands[1:] in ((), (0,)):
            # Autograd refuses the rows of `for row in x` once the loop writes to `x`, but not those of x[i].
            rows = [Call(Tensor.select, "select", False, (source, 0, i), {}) for i in range(len(source))]
            return tuple(self.discrete.run(row, followed) for row in rows)
        copies = call.name in ("tensor", "new_tensor") and call.args[-1:] and call.args[-1] is source
        if not (copies or call.name in DETACHING) or (call.name == "data" and call.in_place):
            return _attempt(call, lambda: self.discrete.run(call, followed))
        if call.in_place:
            result = source
            self.graph.name(source, DETACH)
        else:
            plain = call.replacing(source, source.detach()).run().data
            result = self.discrete.attach(plain, self.discrete.value(source), DETACH)
        self._sever(result)
        return result

    def _export(self, call: Call, followed: list[Tensor]) -> Any:
        tensor = call.args[0]
        if followed:
            self._leave(tensor, NUMPY)
            self.saved.protect(tensor)
        return call.replacing(tensor, tensor.detach()).run()

    def _start_inner_graph(self, call: Call) -> Any:
        """Let the model make a leaf of a detached tensor, as a purifier that descends a gradient does."""
        tensor = call.args[0]
        if tensor not in self.severed:
            return call.run()
        if all(call.operands[1:]):
            self._leave(tensor, DETACH)
            with suppress(RuntimeError):  # torch cannot do this to a view
                tensor.detach_().requires_grad_()
                self.severed.discard(tensor)
            tensor.retain_grad()
        return tensor

    def _leave(self, tensor: Tensor, cut: str) -> None:
        if not self.trips.departures and isinstance(self.model, nn.Module):
            for buffer in self.model.buffers():
                self.familiar[buffer] = True
        self.trips.leave(self.discrete.value(tensor), cut)

    def _note_origin(self, call: Call, result: Any) -> None:
        """Treat what a constructor or `detach` returns as new, and every other result as familiar."""
        tensors = list(_tensors(result))
        if call.name in CONSTRUCTORS or call.name in DETACHING:
            self.admit(tensors)
        for tensor in tensors:
            self.familiar[tensor] = True

    def _sever(self, tensor: Tensor) -> None:
        if tensor.grad_fn is not None:
            self.severed[tensor] = True


def _attempt(call: Call, run: Callable[[], Any]) -> Any:
    """Run an operation. If autograd refuses it, as it does with `out=`, run it as a plain call would."""
    try:
        return run()
    except RuntimeError as error:
        if out_of_memory(error):
            raise
    return _run_without_graph(call)


def _run_without_graph(call: Call) -> Any:
    with torch.no_grad():
        result = call.run()
    if isinstance(result, Tensor) and result.requires_grad and call.args and result is not call.args[0]:
        return result.detach() if isinstance(call.args[0], nn.Parameter) else result  # a view of a weight
    return result


def _identify(func: Any) -> tuple[str, bool]:
    """Return an operation's name without underscores, and whether it writes to its first argument."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", ""), name == "__set__"
    return _parse(name)


@cache
def _parse(name: str) -> tuple[str, bool]:
    bare = name.strip("_")
    if bare in IN_PLACE_OPERATORS:
        return bare[1:], True
    return bare, bare == "setitem" or (name.endswith("_") and not name.endswith("__"))


def _tensors(value: Any, fields: bool = False) -> Iterator[Tensor]:
    """Yield the tensors within nested containers, and with `fields` those in an object's attributes."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(part, int | float):
                yield from _tensors(part, fields)
    elif fields:
        yield from _tensors(dict(getattr(value, "__dict__", {})))
