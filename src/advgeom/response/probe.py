"""Any function from stimuli to responses, behind one interface."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError, cause
from advgeom.core.validation import as_inputs, as_tensor, require_count
from advgeom.models.batches import Batches
from advgeom.models.borrowing import Model, borrowed, placement
from advgeom.models.fingerprint import fingerprint_model
from advgeom.response.views import behind
from advgeom.runtime.runner import Job, Runner

BATCH_VALUES = 1 << 19  # of stimuli or of responses, whichever are larger
MAX_DIFFERENCED = 4096  # features up to which a missing gradient is replaced by differences


class Probe:
    """A borrowed response function. It is given NumPy arrays if the user's stimuli were arrays."""

    def __init__(self, response: Model, like: Tensor, arrays: bool, batch_size: int | None) -> None:
        if batch_size is not None:
            require_count("batch_size", batch_size)
        self.response, self.shape = response, like.shape[1:]
        self.arrays = arrays and not isinstance(getattr(response, "__self__", response), nn.Module)
        self.device, self.dtype = placement(response, like)
        self.working = torch.promote_types(self.dtype, torch.float32)
        self.sample = sample = like[: min(2, batch_size or 2)] if len(like) else like.new_ones(1, *self.shape)
        try:
            first = self._raw(sample)
        except RuntimeError as error:
            raise AdvgeomError(
                f"The response function fails on {self.dtype} stimuli of shape {tuple(sample.shape)} "
                f"({cause(error)}). Pass stimuli shaped and typed as its inputs."
            ) from error
        self.neurons = first.shape[1]
        self.precision = torch.finfo(first.dtype if first.is_floating_point() else self.dtype).eps
        widest = max(self.neurons, self.shape.numel())
        self.batch_size = batch_size or min(1024, max(4, BATCH_VALUES // widest))
        self.passes = Batches(self.batch_size)  # may shrink below `batch_size`, which divides work

    def __call__(self, stimuli: Tensor) -> Tensor:
        """(n, neurons) for one batch, which may be flattened; differentiable if autograd is on."""
        run = lambda rows: self._raw(stimuli[rows]).to(stimuli.device, self.working)  # noqa: E731
        if torch.is_grad_enabled():  # the graphs of its parts would take as much memory
            return run(slice(None))
        parts = list(self.passes.map(run, len(stimuli)))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def chunks(self, work: Callable[[Any], Any], parts: Sequence[Any], *key: Any, title: str) -> list[Any]:
        """`journal.chunks` for this response."""
        sample = self.sample.to(self.device, self.dtype)
        model, key = (self._raw, (self.response, key)) if self.arrays else (self.response, key)
        whole = lambda: (fingerprint_model(model, sample), self.batch_size, key)  # noqa: E731
        return list(Runner.current().map(Job(title=title, parts=parts, compute=work, key=whole)))

    def flat(self, stimuli: Tensor) -> Tensor:
        """(n, features), where and as precisely as the model works."""
        return stimuli.flatten(1).to(self.device, self.working)

    def batches(self, n: int) -> Iterator[slice]:
        return (slice(start, start + self.batch_size) for start in range(0, n, self.batch_size))

    def values(self, stimuli: Tensor, units: Tensor) -> Tensor:
        """The response of one unit to each of any number of stimuli."""
        units, out = units.to(stimuli.device), stimuli.new_empty(len(stimuli), dtype=self.working)
        for rows in self.batches(len(stimuli)):
            out[rows] = self(stimuli[rows]).gather(1, units[rows, None])[:, 0]
        return out

    def gradients(self, stimuli: Tensor, units: Tensor) -> Tensor:
        """The gradient of `values` at (n, features) stimuli; by central differences where autograd fails."""
        out = torch.zeros_like(stimuli)
        run = lambda rows: (rows, self.autograd(stimuli[rows].clone().requires_grad_(), units[rows]))  # noqa: E731
        for rows, found in self.passes.map(run, len(stimuli)):
            out[rows] = self._differences(stimuli[rows], units[rows]) if found is None else found
        return out.nan_to_num_(0, 0, 0)

    def autograd(self, stimuli: Tensor, units: Tensor, *, twice: bool = False) -> Tensor | None:
        """The gradient for one batch that requires it, or None if the function has none."""
        if self.arrays:
            return None
        with torch.enable_grad():
            try:
                chosen = self(stimuli).gather(1, units.to(stimuli.device)[:, None])
            except RuntimeError as error:
                if "numpy()" not in str(error):  # NumPy code refuses a tensor that requires a gradient
                    raise
                return None
            if not chosen.requires_grad:
                return None
            return torch.autograd.grad(chosen.sum(), stimuli, create_graph=twice, allow_unused=True)[0]

    def units(self, units: Any, n: int) -> Tensor:
        """`units` as n indices of neurons."""
        indices = as_tensor(units, "units").cpu()
        if indices.shape != (n,) or (n and indices.is_floating_point()) or indices.dtype == torch.bool:
            raise AdvgeomError(
                f"units is {indices.dtype} of shape {tuple(indices.shape)}, but {n} stimuli need integers of "
                f"shape ({n},). Pass one neuron's index per row."
            )
        if n and not 0 <= int(indices.min()) <= int(indices.max()) < self.neurons:
            raise AdvgeomError(
                f"units runs from {int(indices.min())} to {int(indices.max())}, but the response has neurons "
                f"0 to {self.neurons - 1}. Correct the indices."
            )
        return indices.to(torch.long, copy=True)

    def stimuli(self, value: Any, name: str, n: int | None = None) -> Tensor:
        """Further stimuli, checked against the first ones."""
        x = as_inputs(value, name)
        if x.shape[1:] != self.shape or n not in (None, len(x)):
            wanted = ", ".join(map(str, ("n" if n is None else n, *self.shape)))
            raise AdvgeomError(f"{name} has shape {tuple(x.shape)}, but needs ({wanted}). Reshape it.")
        return x

    def centres(self, centre: Any, n: int) -> Tensor:
        """(n, features) from None (the origin), one stimulus, or one per row."""
        x = torch.zeros(self.shape) if centre is None else as_tensor(centre, "centre")
        x = x[None] if x.shape == self.shape else x
        return self.flat(self.stimuli(x, "centre", 1 if x.shape[:1] == (1,) else n)).expand(n, -1)

    def _raw(self, stimuli: Tensor) -> Tensor:
        n = len(stimuli)
        x = stimuli.reshape(n, *self.shape).to(
            self.device, self.dtype, copy=True, memory_format=torch.contiguous_format
        )
        out = self.response(x.cpu().numpy() if self.arrays else x)  # type: ignore[arg-type]
        if isinstance(out, np.ndarray):
            out = as_tensor(out, "The response")
        if not isinstance(out, Tensor) or out.shape[:1] != (n,) or out.is_complex() or not out.numel():
            got = (
                f"{out.dtype} of shape {tuple(out.shape)}" if isinstance(out, Tensor) else type(out).__name__
            )
            raise AdvgeomError(
                f"For {n} stimuli the function returns {got}, not real responses of shape ({n}, neurons). "
                "Wrap it in a function that picks them, or use response.at_layer or response.margins."
            )
        return out.reshape(n, -1)

    def _differences(self, stimuli: Tensor, units: Tensor) -> Tensor:
        features = stimuli.shape[1]
        if features > MAX_DIFFERENCED:
            raise AdvgeomError(
                f"The response has no gradient, and {features} features are too many for finite differences "
                f"(at most {MAX_DIFFERENCED}). Pass a differentiable function, or smaller stimuli."
            )
        out = torch.empty_like(stimuli)
        for row, (x, unit) in enumerate(zip(stimuli, units, strict=True)):
            size = max(self.precision, torch.finfo(self.dtype).eps) ** (1 / 3) * (float(x.norm()) or 1)
            steps = torch.eye(features).to(x) * size
            up, down = (self.values(x + sign * steps, unit.expand(features)) for sign in (1, -1))
            out[row] = (up - down) / (2 * size)
        return out


@contextmanager
def probing(
    response: Model, stimuli: Any, name: str, batch_size: int | None, seed: int
) -> Iterator[tuple[Probe, Tensor]]:
    """Borrow `response`, and check the `stimuli` that tell which inputs it takes."""
    like = as_inputs(stimuli, name)
    with borrowed(behind(response), seed):
        yield Probe(response, like, isinstance(stimuli, np.ndarray), batch_size), like
