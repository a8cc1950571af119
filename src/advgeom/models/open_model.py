"""A borrowed model that is ready to run: on its device, in its type, and in batches of a suitable size."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError, InputShapeError, cause
from advgeom.core.private_api import is_compiled
from advgeom.core.validation import require_count
from advgeom.models.batches import Batches, out_of_memory
from advgeom.models.borrowing import Loan, Model, owner, placement
from advgeom.models.fingerprint import fingerprint_model

CACHE_BYTES = 16 << 20  # activations of one pass that stay in a usual processor's cache
CPU_BYTES = 192 << 20  # the most for one pass on the CPU, past which nothing is gained
GPU_BYTES = 1 << 30  # for one pass on a device that does not report its memory
# A batch's activations may fill one part in this many of a card. The rest is for gradients, and for an attack
# that aims each input at several classes.
CARD_PARTS = 8
FREE_PARTS = 3  # a pass fills at most one part in this many of what is free when the model is opened
ATTACK_COPIES = 64  # times its input: the least that a row counts for on a GPU
LARGEST_BATCH = 1024
USUAL_BATCH = 64  # rows that repay the overhead of calling each layer
LARGE_INPUT = 1 << 16  # values from which the sample has two inputs and not four, to save time
UNSEEN_ACTIVATIONS = 64  # times its input: the guess for a model whose layers cannot be hooked


class OpenModel:
    """A model inside `borrowed`, with what has been measured to run it.

    Attributes
    ----------
    model
        The user's module or function.
    device, dtype
        Where and how it takes its inputs.
    sample
        A few inputs as it takes them.
    row_bytes
        The size of one input's activations.
    batch_size
        How work is divided, which is the same in every run on one kind of device.
    batches
        The size of a pass. It starts at `batch_size`, or below on a card that is partly in use, and shrinks
        when memory runs out.
    """

    largest_batch = LARGEST_BATCH

    def __init__(self, model: Model, loan: Loan, x: Tensor, batch_size: int | None) -> None:
        if batch_size is not None:
            require_count("batch_size", batch_size)
        self.model = model
        self.loan = loan
        sample = first_rows(x, batch_size)
        self.device, self.dtype = self._placement(sample)
        self.sample = self.place(sample)
        try:
            self.row_bytes = self._measure_activations()
        except AdvgeomError:
            raise
        except (RuntimeError, ValueError) as error:
            raise InputShapeError(
                f"The model fails on inputs of shape {tuple(x.shape)} and type {self.dtype} "
                f"({cause(error)}). Pass inputs shaped and typed as in training."
            ) from error
        except TypeError as error:
            raise InputShapeError(
                f"The model fails on one tensor of inputs ({cause(error)}). If it takes further inputs, pass "
                "them to advgeom.attack as extra_inputs, or wrap it in a function that supplies them."
            ) from error
        self.batch_size = batch_size or self.default_batch_size(USUAL_BATCH)
        self.batches = Batches(self.batch_size)
        if batch_size is None and self.device.type == "cuda":
            self.batches.size = min(
                self.batch_size, self._rows_within(_free_bytes(self.device) // FREE_PARTS)
            )

    def place(self, x: Tensor) -> Tensor:
        """Copy `x` into the form that the model takes. The model may then write to its input."""
        return x.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def run(self, x: Tensor) -> Any:
        """Return the model's output for one batch, as if no earlier pass had touched its buffers."""
        self.loan.restore_buffers()
        self.loan.tally.rows += len(x)
        return self.bind(self.model)(self.place(x))

    def bind(self, model: Model) -> Model:
        """Return the model, or a copy of it, as a function of one tensor."""
        return model

    def default_batch_size(self, at_least: int) -> int:
        """Choose how many inputs to run at once.

        A batch whose activations fit in the CPU cache is fastest. Very small batches lose more to
        per-layer overhead than they gain, so the result is `at_least` or more where memory allows. On a CUDA
        card it follows from the card's whole memory, so that a run resumes whatever else the card holds.
        """
        if self.device.type == "cpu":
            return self._rows_within(min(max(CACHE_BYTES, at_least * self.row_bytes), CPU_BYTES))
        if self.device.type == "cuda":
            return self._rows_within(torch.cuda.mem_get_info(self.device)[1] // CARD_PARTS)
        return self._rows_within(GPU_BYTES)

    def with_batch_size(self, batch_size: int) -> Self:
        """Return the same open model, run in batches of another size."""
        other = copy.copy(self)
        other.batch_size = batch_size
        other.batches = Batches(batch_size)
        return other

    @property
    def fingerprint(self) -> tuple[Any, ...]:
        """Everything that decides the outputs, for the key of a job."""
        return fingerprint_model(self.model, self.sample), self.batch_size

    def _rows_within(self, room: int) -> int:
        """Return the largest power of two of inputs that fit in so many bytes, within the usual limits."""
        row_bytes = self.row_bytes
        if self.device.type != "cpu":  # an attack's copies of the inputs can outweigh a shallow model
            row_bytes = max(row_bytes, ATTACK_COPIES * self.sample[0].nbytes)
        power_of_two = 1 << (room // row_bytes).bit_length() >> 1
        return min(self.largest_batch, max(2, power_of_two))

    def _placement(self, sample: Tensor) -> tuple[torch.device, torch.dtype]:
        """Find the device and type in which the model takes its inputs."""
        return placement(self.model, sample)

    def _measure_activations(self) -> int:
        """Run the sample, and add up the bytes that the leaf modules return for one input."""
        sizes = []

        def record(module: nn.Module, inputs: Any, output: Any) -> None:
            sizes.append(getattr(output, "nbytes", 0))

        with ExitStack() as hooks:
            for part in _hookable_leaves(owner(self.model)):
                hooks.enter_context(part.register_forward_hook(record))
            self.run(self.sample)
        total = self.sample.nbytes + sum(sizes) if sizes else UNSEEN_ACTIVATIONS * self.sample.nbytes
        return total // len(self.sample)


def first_rows(x: Tensor, most: int | None) -> Tensor:
    """Return the few inputs on which a model is tried."""
    rows = min(2 if x.shape[1:].numel() > LARGE_INPUT else 4, most or 4)
    return x[:rows] if len(x) else x.new_zeros(1, *x.shape[1:])


def differentiate(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor | None:
    """Return the gradient of each row's value with respect to that row of `x`.

    The result is None if autograd cannot follow the function: its graph is cut, it hands its input to
    NumPy, or an operation has no derivative. A function that fails without autograd too raises its error.
    """
    try:
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            total = function(leaf).sum()  # passing `grad_outputs` in place of a sum would import SymPy
        return torch.autograd.grad(total, leaf, allow_unused=True)[0] if total.requires_grad else None
    except RuntimeError as error:
        if out_of_memory(error):
            raise
    function(x.detach())
    return None


def _free_bytes(device: torch.device) -> int:
    """Return a card's free memory, with what torch has reserved but does not use."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def _hookable_leaves(module: nn.Module) -> list[nn.Module]:
    """List the leaf modules. TorchScript ignores hooks, and a compiler would build them into its graph."""
    if isinstance(module, torch.jit.ScriptModule) or is_compiled(module):
        return []
    parts = list(module.children())
    return [leaf for part in parts for leaf in _hookable_leaves(part)] if parts else [module]
