"""Carrying the gradient through rounding, thresholds, and tensors of integers or booleans.

Autograd cannot follow an integer or a boolean tensor. So each one that depends on the input gets a shadow:
a floating-point tensor with the same values and a graph. The shadow's graph is used when the values
become floating-point numbers again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from advgeom.attacks.bpda import slopes
from advgeom.attacks.bpda.graph import Graph, Notes
from advgeom.attacks.bpda.slopes import ARITHMETIC, CASTS, REARRANGEMENTS, ROUNDING, RULES, THRESHOLD

INTEGER_CAST = "an integer cast"
MASKING_CONSTANT = 1e4  # from this size on, a constant masks attention scores and is no level of a step

DIVISIONS = frozenset({"div", "divide"})
PRODUCTS = frozenset({"mul", "rmul", "multiply"})
REMAINDERS = frozenset({"mod", "remainder", "fmod", "frac"})
FAKE_QUANTISERS = frozenset(
    {"fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine", "fused_moving_avg_obs_fake_quant"}
)
ASSIGNMENTS = frozenset({"setitem", "copy"})
# The operations with which a discrete step can begin.
TRIGGERS = frozenset(RULES) | CASTS | DIVISIONS | REMAINDERS | FAKE_QUANTISERS | ASSIGNMENTS


class Call(NamedTuple):
    """One call to torch. Its name has no underscores around it."""

    func: Any
    name: str
    in_place: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def operands(self) -> tuple[Any, ...]:
        """The arguments in the order in which they were given."""
        return *self.args, *self.kwargs.values()

    def run(self) -> Any:
        """Make the call."""
        return self.func(*self.args, **self.kwargs)

    def replacing(self, old: Tensor, new: Tensor) -> "Call":
        """Return the same call with another tensor as an argument."""
        args = tuple(new if arg is old else arg for arg in self.args)
        kwargs = {key: new if arg is old else arg for key, arg in self.kwargs.items()}
        return self._replace(args=args, kwargs=kwargs)


class DiscreteSteps:
    """Runs the operations on tensors that depend on the input, and bridges the discrete ones.

    Attributes
    ----------
    shadows
        The shadow of each integer or boolean tensor.
    gates
        The results of thresholds, also after a cast or `1 - mask`. Each maps to the number that it was
        compared with, or to None.
    remainders
        The results of `%`. They have a true gradient, but subtracting one rounds.
    """

    def __init__(self, graph: Graph, severed: Notes) -> None:
        self.graph = graph
        self.severed = severed
        self.shadows = Notes()
        self.gates = Notes()
        self.remainders = Notes()

    def follows(self, value: Any) -> bool:
        """Say whether a value is a tensor that depends on the input, through its graph or its shadow."""
        return isinstance(value, Tensor) and (self.graph.depends_on_input(value) or value in self.shadows)

    def value(self, value: Any) -> Any:
        """Return the floating-point form of an argument: its shadow, if it has one."""
        if isinstance(value, list | tuple):
            return [self.value(part) for part in value]
        if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex():
            return value
        return self.shadows[value] if value in self.shadows else value.float()

    def attach(self, result: Tensor, guide: Tensor, cut: str | None) -> Tensor:
        """Give the gradient of `guide` to a result that has no graph, or else to its shadow."""
        if result.is_floating_point() or result.is_complex():
            return self.graph.bridge(result, guide, cut)
        values = result.dequantize() if result.is_quantized else result.float()
        self.shadows[result] = self.graph.bridge(values, guide, cut)
        return result

    def run(self, call: Call, followed: list[Tensor]) -> Any:
        """Run an operation, of whose arguments those in `followed` depend on the input."""
        result = self._dispatch(call, followed)
        if not isinstance(result, Tensor):
            return result
        if call.name in FAKE_QUANTISERS:  # torch gives these a straight-through gradient itself
            self.graph.name(result, ROUNDING)
        elif call.name in REMAINDERS:
            self.remainders[result] = True
        elif call.name in slopes.COMPARISONS:
            self.gates[result] = _number(call.operands[1])
        elif call.name in ("sign", "sgn", "heaviside"):
            self.gates[result] = 0
        elif all(tensor in self.gates for tensor in followed[: 1 if call.name in CASTS else None]):
            if _only_reshapes_or_combines(call):
                self.gates[result] = self.gates[followed[0]]
        elif call.in_place:
            self.gates.discard(result)
        return result

    def _dispatch(self, call: Call, followed: list[Tensor]) -> Any:
        operands = call.operands
        if call.name in CASTS:
            return self._cast(call)
        if (rule := _rule(call)) is not None:
            guide = rule.guide(*map(self.value, operands[: rule.operands]))
            return self._guided(call, guide, rule.cut)
        if (choice := _choice(call)) is not None:
            return self._choose(call, *choice)
        if call.name in PRODUCTS and followed[0] in self.gates and any(map(_is_masking_factor, operands)):
            return call.replacing(followed[0], followed[0].detach()).run()
        if call.name in PRODUCTS and len(followed) == 2:
            for gate, signal in (followed, followed[::-1]):
                if gate in self.gates and signal not in self.gates and gate.numel() <= signal.numel():
                    return self._gate(call, gate, signal)
        if call.name in ("sub", "subtract") and len(followed) == 2:
            whole, part = followed
            if part in self.remainders:
                return self._guided(call, self.value(whole), ROUNDING)
            if part in self.severed and whole not in self.severed and part.numel() < whole.numel():
                return call.replacing(part, part.detach()).run()  # a shift, as in a stable softmax
        if call.name == "getitem" and _looks_up_levels(*operands) and not self.follows(operands[0]):
            return self._guided(call, self.value(operands[1]) * slopes.mean_spacing(operands[0]), None)
        if call.name == "one_hot":
            result = call.run()
            return self.attach(result, self.value(operands[0])[..., None] * slopes.towards_next(result), None)
        if call.name in ASSIGNMENTS:
            return self._assign(call)
        if any(tensor in self.shadows for tensor in followed):
            return self._repeat_on_shadows(call)
        return call.run()

    def _guided(self, call: Call, guide: Tensor, cut: str | None) -> Any:
        """Run an operation for its values alone, and give its result the gradient of `guide`."""
        if not self.graph.depends_on_input(guide):
            return call.run()
        target = call.args[0] if call.in_place else call.kwargs.get("out")
        if target is None:
            with torch.no_grad():
                result = call.run()
            return self.attach(result.data, guide, cut)
        scratch = target.detach().clone()  # so that the target is unchanged if autograd refuses the write
        with torch.no_grad():
            result = call.replacing(target, scratch).run()
        self.attach(scratch, guide, cut)
        if scratch in self.shadows:
            self._own_shadow(target).copy_(self.shadows[scratch])
        target.copy_(scratch)
        return None if result is None else target

    def _cast(self, call: Call) -> Any:
        source = call.operands[0]
        result = call.run()
        if not isinstance(result, Tensor) or result is source or result.requires_grad:
            return result
        if not self.follows(source) or (result.dtype == torch.bool and source not in self.gates):
            return result
        return self.attach(result, self.value(source), INTEGER_CAST if source.requires_grad else None)

    def _choose(self, call: Call, mask: Tensor, chosen: Any, other: Any) -> Any:
        """Bridge `where(mask, chosen, other)` if a threshold makes it jump to a constant."""
        signals = [branch for branch in (chosen, other) if self.follows(branch)]
        if mask in self.gates and mask in self.shadows:
            if not signals:
                jump = self.value(chosen) - self.value(other)
                return call.run() if _masks(jump) else self._guided(call, self.shadows[mask] * jump, None)
            constant = other if signals[0] is chosen else chosen
            if len(signals) == 1 and self._jumps(mask, signals[0], _number(constant)):
                return self._guided(call, self.value(signals[0]), THRESHOLD)
        if any(signal in self.shadows for signal in signals):
            return self._guided(call, torch.where(mask, self.value(chosen), self.value(other)), None)
        return call.run()

    def _gate(self, call: Call, gate: Tensor, signal: Tensor) -> Any:
        """Multiply a signal by a threshold's result. In `h * (h > 0)` the true gradient is the best one."""
        if self.gates[gate] is not None and self._jumps(gate, signal, 0):
            return self._guided(call, self.value(signal), THRESHOLD)
        return self._guided(call, self.value(signal) * self.value(gate).detach(), None)

    def _jumps(self, mask: Tensor, signal: Tensor, constant: float | None) -> bool:
        """Say whether replacing a signal by a constant is a step. At the threshold itself, it is a clamp."""
        if constant is None or mask.shape != signal.shape:
            return False
        return not _masks(constant) and constant != self.gates[mask]

    def _assign(self, call: Call) -> Any:
        """Run `target[index] = source` or `target.copy_(source)`, either of which may change the type."""
        target = call.args[0]
        index, source = call.args[1:] if call.name == "setitem" else (..., call.operands[1])
        if not isinstance(source, Tensor) or not self.follows(source):
            return call.run()
        if target.requires_grad or target.is_floating_point() or target.is_complex():
            if source in self.shadows:
                call = call.replacing(source, self.attach(source.to(target.dtype), self.value(source), None))
            return call.run()
        result = call.run()
        cut = INTEGER_CAST if source.requires_grad else None
        stored = self.attach(source.detach().to(target.dtype), self.value(source), cut)
        self._own_shadow(target)[index] = self.shadows[stored]
        return result

    def _repeat_on_shadows(self, call: Call) -> Any:
        if call.name in REARRANGEMENTS and call.args and call.args[0] in self.shadows:
            result = call.run()
            if call.name == "view" and result.dtype != call.args[0].dtype:
                return result
            guide = call.replacing(call.args[0], self.shadows[call.args[0]]).run()
            pairs = [(result, guide)] if isinstance(result, Tensor) else zip(result, guide, strict=True)
            for part, shadow in pairs:
                self.shadows[part] = shadow  # the shadow of a view is a view, so writes reach both
            return result
        if call.name not in ARITHMETIC:
            return call.run()
        args = [self.value(arg) for arg in call.args]
        if call.in_place:
            args[0] = args[0].clone()
        kwargs = {key: self.value(arg) for key, arg in call.kwargs.items() if key not in ("dtype", "out")}
        return self._guided(call, call.func(*args, **kwargs), None)

    def _own_shadow(self, tensor: Tensor) -> Tensor:
        self.shadows[tensor] = self.value(tensor)
        return self.shadows[tensor]


def _rule(call: Call) -> slopes.Rule | None:
    first = call.operands[0]
    if call.name in DIVISIONS and call.kwargs.get("rounding_mode"):
        return RULES["floor_divide"]
    if call.name == "threshold" and call.operands[1] == call.operands[2]:  # which is a clamp
        return None
    if call.name in slopes.BOOLEAN_RULES and getattr(first, "dtype", None) == torch.bool:
        return slopes.BOOLEAN_RULES[call.name]
    if call.name in REMAINDERS and (not isinstance(first, Tensor) or first.is_floating_point()):
        return None
    return None if isinstance(first, Tensor) and first.is_complex() else RULES.get(call.name)


def _choice(call: Call) -> tuple[Tensor, Any, Any] | None:
    """Read an operation as `where(mask, chosen, other)`, if it is one."""
    if call.name not in ("where", "masked_fill", "setitem") or len(call.operands) != 3:
        return None
    first, second, third = call.operands
    if call.name == "where":
        return (second, first, third) if call.func is Tensor.where else (first, second, third)
    masks = isinstance(second, Tensor) and second.dtype == torch.bool
    if call.name == "setitem" and not (masks and second.shape == first.shape and _is_scalar(third)):
        return None
    return second, third, first


def _only_reshapes_or_combines(call: Call) -> bool:
    """Say whether an operation on gates gives a gate again."""
    names = CASTS, REARRANGEMENTS, slopes.BOOLEAN_RULES, ("rsub", "sub", "add", "mul", "neg", "detach")
    return any(call.name in group for group in names)


def _looks_up_levels(table: Tensor, index: Any) -> bool:
    return table.ndim == 1 and len(table) > 0 and isinstance(index, Tensor) and index.dtype != torch.bool


def _masks(constant: Any) -> bool:
    return not bool((torch.as_tensor(constant).abs() < MASKING_CONSTANT).all())


def _is_masking_factor(value: Any) -> bool:
    return isinstance(value, int | float) and value <= -MASKING_CONSTANT


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and not value.ndim)


def _number(value: Any) -> float | None:
    """Return the one number that a value holds everywhere, or None if there is none."""
    if not isinstance(value, Tensor):
        return float(value)
    if value.requires_grad or not value.numel() or value.is_complex():
        return None
    lowest, highest = value.aminmax()
    return float(lowest) if lowest == highest else None
