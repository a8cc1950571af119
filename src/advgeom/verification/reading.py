"""Reading a classifier into a graph, and refusing what a graph cannot express."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from advgeom.core.errors import cause
from advgeom.core.seeding import generator_states
from advgeom.models.adapters import Adapter
from advgeom.models.borrowing import owner
from advgeom.models.classifier import OpenClassifier
from advgeom.models.converted import Converted, in_torch
from advgeom.models.open_model import is_compiled
from advgeom.models.outputs import OutputReader, select
from advgeom.verification import rules
from advgeom.verification.call import Call
from advgeom.verification.call_log import CallLog
from advgeom.verification.errors import UnsupportedModelError
from advgeom.verification.graph import SQUASHES, Graph
from advgeom.verification.symbols import Recording, Symbol, samples, symbols_in

MOST_CLASSES = 4096  # the margins take memory in the square of this
# Functions that read only a tensor's shape, type or place ...
METADATA = (
    "shape size sym_size dim ndim ndimension numel __len__ dtype device layout is_cpu is_cuda is_mps "
    "is_nested is_sparse is_quantized is_floating_point is_complex is_contiguous requires_grad "
    "zeros_like ones_like new_zeros new_ones _assert_tensor_metadata"
)
# ... and those that read no more than that of their second argument.
LIKE_ANOTHER = "to type_as view_as reshape_as expand_as"
READS_VALUES = "__bool__ __float__ __int__ item tolist gt ge lt le eq ne __eq__ any all argmax isnan isfinite"
AUGMENTED_ASSIGNMENTS = {"__iadd__": "add", "__isub__": "sub", "__imul__": "mul", "__itruediv__": "div"}
SQUASH_CHAINS = [("softmax",), ("log_softmax",), ("sigmoid",), ("softmax", "log"), ("log_softmax", "exp")]


class Known(NamedTuple):
    """A torch function that the verifier knows. It has no rule if it adds no node."""

    name: str
    rule: Callable[..., int] | None = None
    in_place: bool = False


class Reading(NamedTuple):
    """What one pass on a symbol has shown."""

    graph: Graph
    recording: Recording
    log: CallLog


def read_graph(classifier: OpenClassifier) -> Graph:
    """Record what a classifier computes for one input.

    It is recorded twice, in a batch and alone, and both graphs must agree in every number. That exposes
    a model that keeps state between passes, or that draws from a random generator of its own. A third pass,
    on real values, must make the same calls as the first. Of an ONNX model the conversion is read, provided
    that each of its operations has agreed closely with the runtime's.

    Raises
    ------
    UnsupportedModelError
        If the model does anything that the graph cannot express. The message names it.
    """
    for module in owner(classifier.model).modules():
        if isinstance(module, Converted) and module.obstacle is not None:
            raise UnsupportedModelError(module.obstacle)
        if isinstance(module, torch.jit.ScriptModule) or is_compiled(module):
            raise UnsupportedModelError("it is compiled or TorchScript, and the plain module is needed")
    if classifier.multi_label:
        raise UnsupportedModelError("it is multi-label, and proofs need one class for each input")
    if isinstance(classifier.model, Adapter) or not isinstance(classifier.read, OutputReader):
        raise UnsupportedModelError("it does not compute class scores in torch")
    classifier = in_torch(classifier)
    if classifier.classes > MOST_CLASSES:
        raise UnsupportedModelError(f"it is too large: it has over {MOST_CLASSES:,} classes")
    batch = classifier.sample
    if len(batch) == 1 and classifier.batch_size > 1:  # one row cannot show that rows affect each other
        batch = torch.cat([batch, batch])
    states = generator_states()
    classifier.loan.restore_buffers(compare_values=True)
    try:  # with no restoring between the passes, so that buffers change as they do for the user
        first = _record(classifier, batch)
        alone = _record(classifier, batch[:1])
        real = _log_real_pass(classifier, batch)
    finally:
        classifier.loan.restore_buffers(compare_values=True)
    if generator_states() != states or classifier.stochastic:
        raise UnsupportedModelError("it draws random numbers")
    if first.recording.was_reused or first.graph.fingerprint != alone.graph.fingerprint:
        raise UnsupportedModelError("what it computes changes from pass to pass, or with the batch size")
    if not first.log.matches(real):
        raise UnsupportedModelError("it takes another branch on a real input than on a symbolic one")
    return first.graph


def _log_real_pass(classifier: OpenClassifier, batch: Tensor) -> CallLog:
    x = batch.clone()
    with CallLog(x) as log:
        select(classifier.model(x), len(batch), classifier.output)
    return log


def _record(classifier: OpenClassifier, batch: Tensor) -> Reading:
    """Run the model on a symbol that is shaped like a batch."""
    recording = Recording(batch.clone(), _on_call)
    try:
        with CallLog(recording.input) as log:
            scores = select(classifier.model(recording.input), len(batch), classifier.output)
    except Exception as error:  # the model's own code may raise anything when it meets a symbol
        reason = f"it fails on a symbolic input ({cause(error)})"
        raise recording.refusal or UnsupportedModelError(reason) from error
    finally:
        recording.is_open = False
    if recording.refusal:
        raise recording.refusal
    if log.met_valueless_tensor or recording.has_unreported_writes:
        recording.refuse("it reaches its input through code that torch does not report, such as TorchScript")
    if not isinstance(scores, Symbol) or scores.recording is not recording:
        recording.refuse("its scores do not come from the input by operations that torch reports")
    read = classifier.read
    assert isinstance(read, OutputReader)  # `read_graph` refuses every other kind
    if read.single and scores.squashes and not (scores.squashes == ("sigmoid",) and read.probabilities):
        recording.refuse(f"it applies {scores.squashes[0]} to a single score")
    threshold = 0.5 if read.single and read.probabilities and not scores.squashes else 0.0
    output = recording.combine([(scores.node, 1)])  # allows for the rounding as a softmax shifts its logits
    graph = Graph(tuple(recording.nodes), output, scores.squashes, threshold, recording.precision)
    return Reading(graph, recording, log)


def _on_call(recording: Recording, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Handle a torch function that was called on a symbol."""
    known = _known_functions().get(getattr(function, "overloadpacket", function))
    if known is None:
        recording.refuse(f"it calls {_name(function)}, which is not supported")
    first: Any = args[0] if args else kwargs.get("input", kwargs.get("self"))
    like_another = known.name in LIKE_ANOTHER.split() and not isinstance(first, Symbol)
    if kwargs.pop("out", None) is not None:
        recording.refuse(f"it calls {known.name} with out=")
    if known.name in METADATA.split() or like_another:
        return function(*samples(args), **samples(kwargs))
    if known.name in READS_VALUES.split():
        recording.refuse(f"it has a branch or rule that depends on the data ({known.name})")
    in_place = known.in_place or bool(kwargs.get("inplace"))
    if in_place and not isinstance(first, Symbol):
        recording.refuse(f"it writes values that depend on the input into a constant ({known.name})")
    for symbol in symbols_in([args, kwargs]):
        _require_readable(recording, symbol, first if in_place else None)
    result = function(*samples(args, in_place), **samples(kwargs, in_place))
    call = Call(recording, known.name, function, result)
    call.require(isinstance(result, Tensor), "for several results")
    try:
        symbol = _result(call, known.rule, first, args, kwargs)
    except Exception as error:  # the call works on real values, so the model must not catch this and go on
        recording.refuse(f"it calls {known.name} in a form that is not supported ({cause(error)})")
    return _overwrite(first, symbol) if in_place else symbol


def _require_readable(recording: Recording, operand: Symbol, overwritten: Symbol | None) -> None:
    """Refuse an operand whose node may not be what the real tensor holds when the function reads it."""
    if operand.recording is not recording:
        recording.refuse("it keeps values from one pass for the next")
    if operand.writes != operand.memory.writes:
        recording.refuse("it reads a tensor after an in-place operation on another view of it")
    if overwritten is not None and operand.node != overwritten.node:
        read, written = (symbol.sample.untyped_storage().data_ptr() for symbol in (operand, overwritten))
        if read == written:
            recording.refuse("an in-place operation reads another view of the tensor that it changes")


def _result(call: Call, rule: Any, first: Any, args: Any, kwargs: dict[str, Any]) -> Symbol:
    """Apply a function's rule, and return the symbol of its result."""
    if rule is None:
        return _squash(call, *args, **kwargs)
    node = rule(call, *args, **kwargs)
    is_view = rule in rules.MAY_RETURN_A_VIEW and call.name != "clone"
    symbol = call.graph.symbol(node, call.result, first.memory if is_view else None)
    for operand in symbols_in([args, kwargs]):
        if operand.squashes:
            only_reshaped = operand is first and node == operand.node
            call.require(only_reshaped, f"after {operand.squashes[0]}, which is supported only at the end")
            symbol.squashes = operand.squashes
    return symbol


def _squash(call: Call, input: Symbol, dim: int | None = None, dtype: Any = None, **_: Any) -> Symbol:
    """Note a softmax or sigmoid on the symbol. It adds no node, since it keeps the order of the classes."""
    squashes = (*input.squashes, call.name)
    call.require(squashes in SQUASH_CHAINS, "where it is not supported")
    if call.name in ("softmax", "log_softmax"):
        axis = 1 if dim is None and input.ndim == 2 else dim
        call.require(axis is not None, "without dim=")
        whole_row = input.shape[axis or 0] == call.graph.nodes[input.node].size
        trailing = input.shape[(axis or 0) % input.ndim + 1 :].numel()
        call.require(whole_row and trailing == 1, "along an axis that is not that of the classes")
    symbol = call.graph.symbol(input.node, call.result)
    symbol.squashes = squashes
    return symbol


def _overwrite(target: Symbol, result: Symbol) -> Symbol:
    """Make a symbol stand for the result of an in-place operation. Other views of it become unusable."""
    target.node = result.node
    target.sample = result.sample
    target.squashes = result.squashes
    target.memory.writes += 1
    target.writes = target.memory.writes
    return target


@cache
def _known_functions() -> dict[Any, Known]:
    """Map the function objects that torch reports to what the verifier knows about them."""
    plain = [*METADATA.split(), *READS_VALUES.split()]
    by_name = {name: Known(name) for name in [*plain, *SQUASHES]}
    by_name |= {name + "_": Known(name, in_place=True) for name in ("sigmoid", "log", "exp")}
    for rule, names in rules.RULES.items():
        by_name |= {name: Known(name, rule) for name in names.split()}
        if rule not in (rules.unchanged, rules.rearrange):
            by_name |= {name + "_": Known(name, rule, in_place=True) for name in names.split()}
    by_name |= {operator: by_name[name + "_"] for operator, name in AUGMENTED_ASSIGNMENTS.items()}
    known: dict[Any, Known] = {}
    for name, entry in by_name.items():
        for namespace in (torch, Tensor, functional, torch.ops.aten):
            if (function := getattr(namespace, name, None)) is not None:
                is_attribute = bool(inspect.isdatadescriptor(function))
                known[function.__get__ if is_attribute else function] = entry
    known[functional.batch_norm] = Known("batch_norm", rules.batch_norm)  # its arguments are in another order
    return known


def _name(function: Any) -> str:
    """Name a function, or the attribute whose getter or setter it is."""
    name = getattr(function, "__name__", repr(function))
    return getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name
