"""Choosing the device on which a workflow runs a model.

A device that the user names is used, or the run is refused. With "auto", a CUDA GPU must first agree with
the CPU on a forward and a backward pass, because one without a working backward pass would make any model
look robust. Otherwise the work stays on the CPU, with a warning.
"""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError, AdvgeomWarning, cause
from advgeom.models.borrowing import Model, borrowed, placement
from advgeom.models.classifier import Classifier
from advgeom.models.layers import first_tensor

Device = str | torch.device
CPU = torch.device("cpu")

TRIAL_ROWS = 2  # inputs per trial pass: the fewest that are a batch
OUTPUT_TOLERANCE = 1e-3  # relative difference of outputs: far above float32's rounding in a deep network
GRADIENT_TOLERANCE = 0.05  # the same for gradients, in which rounding can also switch a ReLU on or off
SMALLEST_GRADIENT = 0.1  # relative to the output. A saturated softmax has a smaller one that is all rounding
ROUNDING_UNITS = 16  # machine epsilons that a half-precision model may differ by in addition
RANDOM_DRAWS = 8  # CPU passes that measure how much a stochastic model differs from itself
RANDOM_SPREADS = 3  # multiples of that difference that the GPU is allowed
DITHER = 1e-3  # added to trial inputs, since devices break the ties of a flat image in different ways


@dataclass(frozen=True)
class _Trial:
    """The results of one forward and one backward pass, on the CPU."""

    output: Tensor
    gradient: Tensor  # times the norm of the input, so that it is in the output's units
    epsilon: float  # the machine epsilon of the model's output


def as_device(device: Device) -> torch.device | None:
    """Resolve a device's name, and check that the device works.

    Parameters
    ----------
    device
        "auto", or any name that torch knows, such as "cpu", "cuda:1" or "mps".

    Returns
    -------
    torch.device or None
        The device. For "auto" it is the current CUDA GPU if that agrees with the CPU on a small network,
        and otherwise None.

    Raises
    ------
    AdvgeomError
        If a device that was named does not exist here.

    Examples
    --------
    >>> as_device("cpu")
    device(type='cpu')
    """
    if device == "auto":
        return _working_gpu() if torch.cuda.is_available() else None
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise AdvgeomError(f"Device {device!r} cannot be used ({cause(error)}). Pass auto or cpu.") from error


def placed(model: Model, device: Device, sample: Tensor) -> Model:
    """Return a model that runs on `device`. The user's own module never moves: a copy does.

    Parameters
    ----------
    model
        A module, a function or a `Classifier`, whose surrogate moves with it.
    device
        As for `as_device`. With "auto", these stay where they are: a function, a module that is on a GPU,
        and one that fails on the GPU or disagrees there with the CPU.
    sample
        A batch of inputs to try the model on.

    Returns
    -------
    Model
        The model with the user's own modules if they stay, or else with their copies.

    Raises
    ------
    AdvgeomError
        If the model cannot run on a device that was named.
    """
    target = as_device(device)
    if target is None:
        return model
    sample = sample[:TRIAL_ROWS].detach().cpu()
    parts = _parts(model)
    if device != "auto":
        return _rebuilt(model, [_moved(part, target, sample) for part in parts])
    movable = [part for part in parts if isinstance(part, nn.Module) and placement(part, sample)[0] == CPU]
    if len(movable) < len(parts):
        return model
    try:
        return _rebuilt(model, [_verified_copy(part, target, sample) for part in movable])
    except Exception as error:  # a model may raise anything
        message = f"The model cannot be run on {target} ({cause(error)}). It stays on the CPU."
        warnings.warn(message, AdvgeomWarning, stacklevel=3)
        return model


def _parts(model: Model) -> list[Model]:
    """List what must move together: the model, and a classifier's surrogate if it has one."""
    if not isinstance(model, Classifier):
        return [model]
    return [model.model] if model.surrogate is None else [model.model, model.surrogate]


def _rebuilt(model: Model, parts: Sequence[Model]) -> Model:
    """Put together what `_parts` has listed."""
    return model.with_model(*parts) if isinstance(model, Classifier) else parts[0]


def _working_gpu() -> torch.device | None:
    """Try the current CUDA GPU on a small network. A torch that was built for other GPUs fails here."""
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False):
            torch.default_generator.manual_seed(0)
            network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))
            sample = torch.rand(TRIAL_ROWS, 3, 4, 4)
        gpu = torch.zeros(1, device="cuda").device
        _verified_copy(network, gpu, sample)
    except RuntimeError as error:
        message = f"The CUDA GPU does not work ({cause(error)}). The CPU is used."
        warnings.warn(message, AdvgeomWarning, stacklevel=4)
        return None
    return gpu


def _moved(model: Model, device: torch.device, sample: Tensor) -> Model:
    """Return the model on a device that the user has named, after one forward pass there."""
    if placement(model, sample)[0] == device:
        return model
    if not isinstance(model, nn.Module):
        raise AdvgeomError(f"A function cannot be moved to {device}. Pass its nn.Module, or device='auto'.")
    try:
        moved = _copy_to(model, device)
        with borrowed(moved):
            moved(sample.to(device, placement(moved, sample)[1], copy=True))
    except Exception as error:  # a model may raise anything
        raise AdvgeomError(
            f"The model cannot be run on {device} ({cause(error)}). "
            "Keep all its tensors in parameters and buffers, in types that the device has."
        ) from error
    return moved


def _copy_to(model: nn.Module, device: torch.device) -> nn.Module:
    """Copy a module, sending each weight straight to the device so that none is held twice on the CPU."""
    copies = {}
    with torch.inference_mode(False):
        for tensor in chain(model.parameters(), model.buffers()):
            values = tensor.detach().to(device, copy=True)
            is_parameter = isinstance(tensor, nn.Parameter)
            copies[id(tensor)] = nn.Parameter(values, requires_grad=False) if is_parameter else values
        return copy.deepcopy(model, copies).to(device)  # TorchScript and RNNs still need `to`


def _verified_copy(model: nn.Module, device: torch.device, sample: Tensor) -> nn.Module:
    """Copy a module from the CPU to a device. Raises RuntimeError unless both give the same results."""
    moved = _copy_to(model, device)
    noise = torch.rand(sample.shape, generator=torch.Generator().manual_seed(0))
    x = torch.minimum(sample + DITHER * noise, sample.max())
    try_passes = partial(_try_passes, x=x, differentiate=True)
    try:
        on_cpu = try_passes(model)
    except RuntimeError:  # the model has no backward pass on any device, and is attacked without one
        try_passes = partial(try_passes, differentiate=False)
        on_cpu = try_passes(model)
    on_device = try_passes(moved)
    rounding = ROUNDING_UNITS * max(on_cpu.epsilon, on_device.epsilon)
    allowed = torch.tensor([OUTPUT_TOLERANCE, GRADIENT_TOLERANCE]) + rounding
    differences = _differences(on_device, on_cpu)
    if not (differences <= allowed).all():  # each device has its own random numbers, which may explain it
        draws = [_differences(try_passes(model, seed=1 + seed), on_cpu) for seed in range(RANDOM_DRAWS)]
        allowed += RANDOM_SPREADS * torch.stack(draws).amax(0)
    for name, difference, limit in zip(("output", "gradient"), differences, allowed, strict=True):
        if not difference <= limit:
            raise RuntimeError(f"its {name} differs from the CPU's by {difference:.1%}")
    return moved


def _try_passes(model: nn.Module, x: Tensor, *, differentiate: bool, seed: int = 0) -> _Trial:
    """Run a model, and differentiate a fixed weighted sum of its outputs with respect to the input."""
    with borrowed(model, seed), torch.set_grad_enabled(differentiate):
        x = x.to(*placement(model, x), copy=True).requires_grad_(differentiate)
        output = first_tensor(model(x.clone()))  # the model may write to its input
        if output is None:
            raise RuntimeError("it returns no tensor of scores to compare with the CPU's")
        gradient = torch.zeros_like(x)
        if output.requires_grad:
            # Unequal weights, since probabilities always sum to 1.
            weights = torch.arange(output.numel()).cos().view(output.shape).to(output)
            (gradient,) = torch.autograd.grad((weights * output).sum(), x, materialize_grads=True)
    scaled = gradient.cpu().double() * x.detach().cpu().double().norm()
    return _Trial(output.detach().cpu().double(), scaled, torch.finfo(output.dtype).eps)


def _differences(trial: _Trial, expected: _Trial) -> Tensor:
    """Return the relative L2 differences of the outputs and of the gradients."""
    output_size = _norm(expected.output)
    gradient_size = max(_norm(expected.gradient), SMALLEST_GRADIENT * output_size)
    differences = [
        _distance(trial.output, expected.output) / output_size,
        _distance(trial.gradient, expected.gradient) / gradient_size,
    ]
    return torch.tensor(differences)


def _norm(values: Tensor) -> float:
    """Return the L2 norm of the finite values, kept above zero so that it can divide."""
    return max(float(values[values.isfinite()].norm()), torch.finfo(torch.float32).tiny)


def _distance(values: Tensor, expected: Tensor) -> float:
    """Return the L2 distance, leaving out what is finite on neither side, as a masked class's logit is."""
    return float((values - expected)[values.isfinite() | expected.isfinite()].norm())
