"""Borrowing a user's model, and giving it back as it was."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count
from advgeom.models.precision import full_precision

Model = Callable[[Tensor], Any]


def owner(model: Model) -> nn.Module:
    """The module behind a model or one of its bound methods; an empty one for any other function."""
    module = getattr(model, "__self__", model)
    return module if isinstance(module, nn.Module) else nn.Identity()


def placement(model: Model, x: Tensor) -> tuple[torch.device, torch.dtype]:
    """The device and type in which the model takes its input: those of its weights, or else of `x`."""
    module = owner(model)
    weight = next((t for t in chain(module.parameters(), module.buffers()) if t.is_floating_point()), x)
    return weight.device, weight.dtype


@contextmanager
def borrowed(model: Model, seed: int = 0) -> Iterator[None]:
    """Evaluation mode, frozen weights, full precision, a private random stream, and autograd only on request.

    Undoes `torch.inference_mode` for the duration, so that gradients can be taken. Every flag is
    restored on the way out, also after an exception.
    """
    if not callable(model):
        raise AdvgeomError(
            f"The model is a {type(model).__name__}, which cannot be called. Pass an nn.Module or a "
            "function; load a state dict into its module first."
        )
    require_count("seed", seed, 0)
    module = owner(model)
    training = [part for part in module.modules() if getattr(part, "training", False)]
    learning = [weight for weight in module.parameters() if weight.requires_grad]
    thread = threading.get_ident()

    def evaluate(part: nn.Module, inputs: Any) -> None:
        if getattr(part, "training", False) and threading.get_ident() == thread:
            training.append(part)
            part.training = False

    # A plain function hides its modules, so they are caught as it calls them.
    hidden = module is not model and module is not getattr(model, "__self__", None)
    try:
        for part in training:
            part.training = False
        for weight in learning:
            weight.requires_grad = False
        with (
            register_module_forward_pre_hook(evaluate) if hidden else nullcontext(),
            torch.inference_mode(False),
            torch.no_grad(),
            full_precision(),
            reseeded(model, seed),
        ):
            yield
    finally:
        for part in training:
            part.training = True
        for weight in learning:
            weight.requires_grad = True


@contextmanager
def reseeded(model: Model, seed: int) -> Iterator[None]:
    """A private random stream, on the CPU and on the model's GPUs."""
    gpus = {weight.get_device() for weight in owner(model).parameters() if weight.is_cuda}
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
            generator.manual_seed(int(seed))
        yield


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware, summing in float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    onednn = torch.backends.mkldnn
    usable = device.type == "cpu" and onednn.is_available() and bool(onednn.enabled)
    return usable and torch.cpu._is_avx512_bf16_supported()
