"""Any classifier as one function from inputs to logits."""

import copy
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError, cause
from advgeom.core.rows import Inputs
from advgeom.core.validation import require_count
from advgeom.models.batches import Batches
from advgeom.models.borrowing import Model, borrowed, owner, placement
from advgeom.models.fingerprint import fingerprint_model
from advgeom.models.outputs import Reader, Selector
from advgeom.runtime.runner import Job, Runner

CACHE_BYTES, CPU_BYTES, GPU_BYTES = 16 << 20, 192 << 20, 1 << 30  # of one pass's activations
CHUNK_BYTES = 1 << 30  # of activations, in a chunk of forward passes
RANDOM_PASSES = 16
LARGE_INPUT = 1 << 16  # values


class OpenClassifier:
    """A borrowed model with its output form, classes, device and batch size worked out."""

    def __init__(self, model: Model, x: Tensor, output: Selector, batch_size: int | None) -> None:
        if batch_size is not None:
            require_count("batch_size", batch_size)
        self.model = model
        self.device, self.dtype = placement(model, x)
        probes = 2 if x.shape[1:].numel() > LARGE_INPUT else 4
        sample = x[: min(probes, batch_size or 4)] if len(x) else x.new_zeros(1, *x.shape[1:])
        self.sample = self.place(sample)
        try:
            self.read = Reader(model, self.place(sample), output)
        except AdvgeomError:
            raise
        except (RuntimeError, ValueError) as error:
            raise AdvgeomError(
                f"The model fails on inputs of shape {tuple(x.shape)} ({cause(error)}). "
                "Pass inputs shaped as in training."
            ) from error
        self.passes, self.stand_ins = 1, dict[Any, Model]()
        logits, self.row_bytes = self._measure()
        self.seen, self.classes = logits, logits.shape[1]
        # The spread of a leading logit between passes, from rounding or a random model: a second
        # difference over a step so small that nothing else shows in it.
        near, far = (self(self.sample * (1 - step)) for step in (2e-6, 4e-6))
        bends = (logits - 2 * near + far).gather(1, logits.topk(2).indices).nan_to_num(0, 0, 0)
        self.noise = float(bends.square().mean().div(6).sqrt())
        self.precision = max(self.read.precision, torch.finfo(self.dtype).eps)
        self.plan(batch_size or self.rows_per_pass(64))

    def plan(self, batch_size: int) -> None:
        """`batch_size` divides work, the same way in every run. `batches` may shrink below it."""
        self.batch_size, self.batches = batch_size, Batches(batch_size)

    def rows_per_pass(self, enough: int) -> int:
        """What fits the cache, or if that is under `enough` rows to repay each layer's call, up to those."""
        room = (
            min(max(CACHE_BYTES, enough * self.row_bytes), CPU_BYTES)
            if self.device.type == "cpu"
            else GPU_BYTES
        )
        return min(1024, max(2, 1 << (room // self.row_bytes).bit_length() >> 1))

    def place(self, x: Tensor) -> Tensor:
        """A copy of `x` as the model takes it. The model may then write to its input."""
        return x.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def varying(self, x: Tensor, tolerance: float = 1e-5) -> Tensor:
        """Whose logits differ between two passes, by more than that share of the leading ones."""
        first = self.logits(x)
        spread = (self.logits(x) - first).nan_to_num(0).abs().amax(1)
        return spread > max(tolerance, self.precision) * magnitude(first)

    def steadied(self) -> "OpenClassifier":
        """For a random model, the mean of several passes: an example must not rest on one lucky draw."""
        if not self.varying(self.sample, max(1e-3, 4 * self.precision)).any():  # `noise` covers less
            return self
        steady = copy.copy(self)
        steady.passes, steady.noise = RANDOM_PASSES, self.noise / math.sqrt(RANDOM_PASSES)
        return steady

    def __call__(self, x: Tensor) -> Tensor:
        """Logits of one batch, differentiable if autograd is on."""
        draws = [self.read(self.model, self.place(x)) for _ in range(self.passes)]
        return draws[0] if self.passes == 1 else torch.stack(draws).mean(0)

    def gradient(self, x: Tensor, loss: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """One batch's logits, each row's loss, and its gradient, which is zero where the graph is cut."""
        try:
            with torch.enable_grad():
                logits = self(x := x.detach().requires_grad_())
                total = (value := loss(logits)).sum()  # passing `grad_outputs` would import SymPy
            if not value.requires_grad:
                return logits, value, torch.zeros_like(x)
            (slope,) = torch.autograd.grad(total, x, materialize_grads=True)
        except RuntimeError as error:
            if not re.search(r"numpy\(\)|[Ii]nference tensor|inplace operation|not implemented", str(error)):
                raise
            raise AdvgeomError(
                f"The model cannot be differentiated ({cause(error)}). Repair that, or pass "
                "lambda x: model(x.detach()) for gradient-free attacks."
            ) from error
        return logits.detach(), value.detach(), slope

    def logits(self, x: Tensor) -> Tensor:
        """Logits of any number of inputs, on the device of `x`."""
        if not len(x):
            return self(self.sample)[:0].to(x.device)
        return torch.cat([*self.batches.map(lambda rows: self(x[rows]), len(x))]).to(x.device)

    def classify(self, x: Inputs) -> Tensor:
        """`logits` on the CPU, for inputs so many that they may be worth chunks, or not fit in memory."""
        size = max(self.batch_size, CHUNK_BYTES // self.row_bytes)
        if len(x) <= size:
            return self.logits(x[:]).cpu()
        parts = [slice(start, start + size) for start in range(0, len(x), size)]
        work = lambda rows: self.logits(x[rows]).cpu()  # noqa: E731
        job = Job(title="Classifying", parts=parts, compute=work, key=lambda: (self.fingerprint, x))
        return torch.cat([*Runner.current().map(job)])

    @property
    def fingerprint(self) -> tuple[Any, ...]:
        """Everything that decides the logits, for the key of a job."""
        return (
            fingerprint_model(self.model, self.sample),
            self.seen,
            self.read.selector,
            self.batch_size,
            self.passes,
        )

    def _measure(self) -> tuple[Tensor, int]:
        """The sample's logits, and the bytes of activations per input."""
        sizes = [self.sample.nbytes]
        hooks = [
            part.register_forward_hook(lambda module, args, out: sizes.append(getattr(out, "nbytes", 0)))
            for part in owner(self.model).modules()
            if not any(part.children()) and not isinstance(part, torch.jit.ScriptModule)
        ]
        try:
            logits = self(self.sample)
        finally:
            for hook in hooks:
                hook.remove()
        seen = sum(sizes) if len(sizes) > 1 else 64 * sizes[0]
        return logits, seen // len(self.sample)


def magnitude(logits: Tensor) -> Tensor:
    """The size of each row's two leading logits. A masked class, far below them, may sit at -1e9."""
    return logits.nan_to_num(0, 0).topk(2).values.abs().amax(1)


def decide(logits: Tensor) -> Tensor:
    """The predicted classes; -1 where a logit is NaN."""
    return logits.argmax(1).masked_fill(logits.isnan().any(1), -1)


@contextmanager
def open_classifier(
    model: Model, x: Tensor, *, output: Selector = None, batch_size: int | None = None, seed: int = 0
) -> Iterator[OpenClassifier]:
    """Borrow `model` for inputs like `x`."""
    with borrowed(model, seed):
        yield OpenClassifier(model, x, output, batch_size)
