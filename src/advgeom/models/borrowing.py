"""Borrowing a user's model, and giving it back as it was."""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from advgeom.core.errors import AdvgeomError
from advgeom.core.private_api import cpu_has_bfloat16
from advgeom.core.seeding import seeded
from advgeom.core.validation import require_count
from advgeom.models.buffers import SavedBuffers
from advgeom.models.precision import full_precision
from advgeom.models.recurrent import differentiable_rnns

Model = Callable[[Tensor], Any]
DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
CAPTURE_DEPTH = 3  # references to follow to a function's module: enough for `lambda x: self.models["a"](x)`
CAPTURE_ITEMS = 16  # items of a container to look at, since a captured data set may be long


def owner(model: Model) -> nn.Module:
    """Return the module behind a model or one of its bound methods, and an empty one for other functions."""
    module = getattr(model, "__self__", model)
    return module if isinstance(module, nn.Module) else nn.Identity()


def placement(model: Model, x: Tensor) -> tuple[torch.device, torch.dtype]:
    """Find the device and type in which the model takes its input: those of its weights, or else of `x`.

    A function that wraps a module on another device gets its inputs there if it fails on `x` as it is.
    """
    if (weight := _first_weight([owner(model)])) is not None:
        return weight.device, weight.dtype
    weight = _first_weight(_captured_modules(model))
    if weight is not None and weight.device != x.device:
        try:
            with borrowed(model):
                model(x[:2].clone())
        except RuntimeError:
            return weight.device, x.dtype
    return x.device, x.dtype


def weights_type(model: Model) -> torch.dtype | None:
    """Return the type of a module's weights, or of one that a function refers to, or None without any."""
    weight = _first_weight(_captured_modules(model))
    return None if weight is None else weight.dtype


@dataclass
class Tally:
    """A count of the inputs that a model has been given, for an attack with a cap on queries."""

    rows: int = 0


class Loan:
    """The modules of a borrowed model, with what is needed to give them back as they were."""

    def __init__(self, keep_dropout: bool) -> None:
        self.keep_dropout = keep_dropout
        self.modes: dict[nn.Module, bool] = {}
        self.buffers: list[SavedBuffers] = []
        # Whether dropout was in training mode inside a model in evaluation mode, and is now off.
        self.stopped_dropout = False
        self.tally = Tally()

    @property
    def has_weights(self) -> bool:
        """Whether the model has so far run a torch module with weights."""
        return _first_weight(self.modes) is not None

    def take(self, module: nn.Module) -> None:
        """Put a module and its parts in evaluation mode, and save their buffers."""
        if module in self.modes:
            return
        parts = [part for part in module.modules() if part not in self.modes]
        self.modes |= {part: _is_training(part) for part in parts}
        if any(map(_is_training, parts)):
            _set_mode(module, False)
        for part in parts:
            if isinstance(part, DROPOUT) and self.keep_dropout:
                part.train()
            elif isinstance(part, DROPOUT) and self.modes[part] and not part.training:
                self.stopped_dropout |= part.p > 0 and not self.modes[module]
        self.buffers += [SavedBuffers(part) for part in parts if SavedBuffers.needed_for(part)]

    def restore_buffers(self, *, compare_values: bool = False) -> None:
        """Undo what passes have done to the buffers, so that the next one meets the user's own model."""
        for saved in self.buffers:
            saved.restore(compare_values=compare_values)

    def give_back(self) -> None:
        """Restore the buffers and each module's mode. Parents come first, since they set their parts."""
        self.restore_buffers(compare_values=True)
        for module, training in self.modes.items():
            if _is_training(module) != training:
                _set_mode(module, training)


@contextmanager
def borrowed(model: Model, seed: int = 0, *, keep_dropout: bool = False) -> Iterator[Loan]:
    """Run a model in evaluation mode, with frozen weights, full precision and a private random stream.

    Autograd is off, but can be turned on even inside `torch.inference_mode`. Modes, flags and buffers
    are restored on the way out, also after an exception.
    """
    if not callable(model):
        raise AdvgeomError(
            f"The model is a {type(model).__name__}, which cannot be called. This needs an nn.Module or a "
            "function; load a state dict into its module first."
        )
    require_count("seed", seed, 0)
    loan = Loan(keep_dropout)
    learning = [weight for weight in owner(model).parameters() if weight.requires_grad]
    if any(weight.is_inference() for weight in learning):
        raise AdvgeomError(
            "The model's weights were made under torch.inference_mode(), so no gradient can pass them. Build "
            "and load it outside that block, or pass copy.deepcopy(model)."
        )
    is_function = not isinstance(getattr(model, "__self__", model), nn.Module)
    with torch.inference_mode(False), torch.no_grad():
        try:
            loan.take(owner(model))
            for weight in learning:
                weight.requires_grad = False
            with (
                _taking_called_modules(loan) if is_function else nullcontext(),
                full_precision(),
                differentiable_rnns(model if is_function else owner(model)),
                seeded(seed),
            ):
                yield loan
        finally:
            loan.give_back()
            for weight in learning:
                weight.requires_grad = True


def has_bfloat16(device: torch.device) -> bool:
    """Say whether the device multiplies bfloat16 in hardware, summing in float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    onednn = torch.backends.mkldnn
    return device.type == "cpu" and onednn.is_available() and bool(onednn.enabled) and cpu_has_bfloat16()


def _taking_called_modules(loan: Loan) -> Any:
    """A plain function hides its modules, so catch them as this thread calls them."""
    thread = threading.get_ident()

    def take(module: nn.Module, inputs: Any) -> None:
        if threading.get_ident() == thread:
            loan.take(module)

    return register_module_forward_pre_hook(take)


def _is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # frozen TorchScript has no mode


def _set_mode(module: nn.Module, training: bool) -> None:
    """Call the module's own `eval` or `train`, which it may have overridden."""
    try:
        module.train() if training else module.eval()
    except NotImplementedError:  # an exported program has its mode built in
        module.training = training


def _first_weight(modules: Iterable[nn.Module]) -> Tensor | None:
    tensors = (tensor for module in modules for tensor in chain(module.parameters(), module.buffers()))
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)


def _captured_modules(value: Any, depth: int = CAPTURE_DEPTH) -> Iterator[nn.Module]:
    """Yield the modules that a function or an object refers to, directly or through others."""
    if isinstance(value, nn.Module):
        yield value
    elif depth and not (inspect.ismodule(value) or inspect.isclass(value)):
        for held in _held_by(value):
            yield from _captured_modules(held, depth - 1)


def _held_by(value: Any) -> list[Any]:
    """List what a container, an object or a function holds."""
    if isinstance(value, dict | list | tuple):
        return list(islice(value.values() if isinstance(value, dict) else value, CAPTURE_ITEMS))
    held = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, partial):
        held += [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        held.append(value.__self__)
    if inspect.isfunction(value) or inspect.ismethod(value):
        held += getattr(value, "__defaults__", None) or ()
        with suppress(TypeError, ValueError):  # it is no Python function, or a variable is not set yet
            variables = inspect.getclosurevars(value)
            held += [*variables.nonlocals.values(), *variables.globals.values()]
    return held
