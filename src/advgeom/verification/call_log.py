"""The check that a model treats a symbol as it treats a real batch.

A model can tell the two apart, by their type or by catching an error, and then take another branch. Comparing
scores would miss that wherever both branches agree on the given inputs, so the calls themselves are compared.
"""

from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from advgeom.verification.symbols import Symbol, leaves


class LoggedCall(NamedTuple):
    """A torch function with its arguments, as a flat list."""

    function: Any
    arguments: list[Any]


class CallLog(TorchFunctionMode):
    """Lists the torch functions that one pass calls on its input `x`, and on the tensors derived from that.

    Attributes
    ----------
    calls
        Those calls, in order.
    met_valueless_tensor
        Whether a call took a plain tensor without values, as unreported code makes out of a symbol.
    """

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.calls: list[LoggedCall] = []
        self.met_valueless_tensor = False
        self._derived = {id(x): x}  # holding each tensor keeps its id from being reused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = list(leaves([args, kwargs]))
        self.met_valueless_tensor |= any(type(value) is Tensor and value.is_meta for value in arguments)
        if not any(id(value) in self._derived for value in arguments):
            return func(*args, **(kwargs or {}))
        self.calls.append(LoggedCall(func, arguments))
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self._derived[id(result)] = result
        return result

    def matches(self, real: "CallLog") -> bool:
        """Say whether this pass on a symbol made the same calls as a real one, with the same constants."""
        return len(self.calls) == len(real.calls) and all(map(_same_call, self.calls, real.calls))


def _same_call(symbolic: LoggedCall, real: LoggedCall) -> bool:
    if symbolic.function != real.function or len(symbolic.arguments) != len(real.arguments):
        return False
    return all(map(_same_constant, symbolic.arguments, real.arguments))


def _same_constant(symbolic: Any, real: Any) -> bool:
    """Compare an argument of the two passes, if it is a number, a slice or a tensor other than a symbol."""
    if symbolic is real or isinstance(symbolic, Symbol):
        return True
    if isinstance(symbolic, Tensor):
        return isinstance(real, Tensor) and torch.equal(symbolic, real)
    return bool(symbolic == real) if isinstance(symbolic, Real | slice) else True
