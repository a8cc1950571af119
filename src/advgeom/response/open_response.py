"""Any function from stimuli to neurons' responses, ready to be run and differentiated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError, cause
from advgeom.core.seeding import seeded
from advgeom.core.validation import as_inputs, as_tensor, require_count
from advgeom.models.batches import Batches, out_of_memory
from advgeom.models.borrowing import Loan, Model, borrowed, placement
from advgeom.models.classifier import Classifier, unwrapped
from advgeom.models.open_model import LARGEST_BATCH, OpenModel, differentiate
from advgeom.models.outputs import Selector, select
from advgeom.response.views import model_behind
from advgeom.runtime.runner import Runner

BATCH_VALUES = 1 << 19  # stimulus or response values in a default batch, which then stay in the CPU cache
SMALLEST_BATCH = 4  # fewer stimuli than this do not repay the overhead of a call
MAX_DIFFERENCED = 4096  # features up to which finite differences, at two passes each, replace a gradient


class OpenResponse(OpenModel):
    """A response function inside `open_response`. The package's functions accept it in the function's place.

    To an `OpenModel` it adds functions that take NumPy arrays, the choice of one neuron per stimulus,
    and finite differences where there is no gradient.

    Attributes
    ----------
    shape
        The shape of one stimulus.
    neurons
        How many responses the function returns for one stimulus.
    takes_arrays
        Whether the function is given NumPy arrays, because the user's stimuli were arrays.
    working_type
        The number type of computations outside the model, which is at least float32.
    precision
        The machine epsilon of the responses.
    runner
        Runs the jobs of the function that opened the response.
    """

    def __init__(
        self, response: Model, loan: Loan, stimuli: Tensor, batch_size: int | None, *, arrays: bool
    ) -> None:
        model = unwrapped(response)
        self.shape = stimuli.shape[1:]
        self.output: Selector = response.output if isinstance(response, Classifier) else None
        self.takes_arrays = arrays and not isinstance(getattr(model, "__self__", model), nn.Module)
        self.runner = Runner.current()
        super().__init__(_given_arrays(model) if self.takes_arrays else model, loan, stimuli, batch_size)
        self.working_type = torch.promote_types(self.dtype, torch.float32)

        responses = self._responses(self.sample)
        self.neurons = responses.shape[1]
        self.precision = torch.finfo(responses.dtype if responses.is_floating_point() else self.dtype).eps
        fitting = BATCH_VALUES // max(self.neurons, self.shape.numel())
        self.batch_size = batch_size or min(LARGEST_BATCH, max(SMALLEST_BATCH, fitting))
        self.batches = Batches(self.batch_size)

    def run(self, x: Tensor) -> Any:
        """Return the function's output for one batch, or say which stimuli it refuses."""
        try:
            return super().run(x)
        except Exception as error:  # a user's function may raise anything
            about_autograd = x.requires_grad and isinstance(error, RuntimeError)  # left to `differentiate`
            if about_autograd or out_of_memory(error) or isinstance(error, AdvgeomError):
                raise
            low, high = (float(value) for value in x.detach().aminmax())
            raise AdvgeomError(
                f"The model fails on {self.dtype} stimuli of shape {tuple(x.shape)} with values from "
                f"{low:.3g} to {high:.3g} ({cause(error)}). Pass stimuli shaped and typed as its inputs. "
                "Stimuli are not clipped to the data's range, so a model that checks its input range "
                "must be passed without that check."
            ) from error

    def __call__(self, stimuli: Tensor) -> Tensor:
        """Return the (n, neurons) responses to stimuli, which may be flat. Autograd can follow them."""

        def respond(rows: slice) -> Tensor:
            return self._responses(stimuli[rows]).to(stimuli.device, self.working_type)

        if torch.is_grad_enabled():  # smaller batches would save nothing, since their graphs add up
            return respond(slice(None))
        parts = list(self.batches.map(respond, len(stimuli)))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    @property
    def fingerprint(self) -> tuple[Any, ...]:
        """Everything that decides the responses, for the key of a job."""
        return super().fingerprint, self.output

    def flatten(self, stimuli: Tensor) -> Tensor:
        """Turn stimuli into (n, features) rows on the model's device, in the working type."""
        return stimuli.flatten(1).to(self.device, self.working_type)

    def as_given(self, stimuli: Tensor) -> Any:
        """Return stimuli in the form in which the user passed theirs: as an array or as a tensor."""
        return stimuli.cpu().numpy() if self.takes_arrays else stimuli

    def slices(self, n: int) -> list[slice]:
        """Divide `n` rows into batches, which are the same in every run."""
        return [slice(start, start + self.batch_size) for start in range(0, n, self.batch_size)]

    def values(self, stimuli: Tensor, units: Tensor) -> Tensor:
        """Return the response of neuron units[i] to stimuli[i], for any number of stimuli."""
        units = units.to(stimuli.device)
        values = stimuli.new_empty(len(stimuli), dtype=self.working_type)
        for rows in self.slices(len(stimuli)):
            values[rows] = self(stimuli[rows]).gather(1, units[rows, None])[:, 0]
        return values

    def gradients(self, stimuli: Tensor, units: Tensor) -> Tensor:
        """Return the gradient of `values` at flat stimuli, by finite differences where autograd has none."""

        def gradient(rows: slice) -> Tensor:
            function = partial(self.values, units=units[rows])
            exact = None if self.takes_arrays else differentiate(function, stimuli[rows].clone())
            if exact is not None:
                return exact
            return torch.stack(list(map(self._differences, stimuli[rows], units[rows])))

        parts = list(self.batches.map(gradient, len(stimuli)))
        return torch.cat(parts).nan_to_num_(0, 0, 0) if parts else torch.zeros_like(stimuli)

    def as_units(self, units: Any, n: int) -> Tensor:
        """Check that `units` holds the indices of `n` neurons, and return them on the CPU."""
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

    def as_stimuli(self, value: Any, name: str, n: int | None = None) -> Tensor:
        """Check that further stimuli are shaped like the first, and that there are `n` if that is given."""
        x = as_inputs(value, name)
        if x.shape[1:] != self.shape or n not in (None, len(x)):
            wanted = ", ".join(map(str, ("n" if n is None else n, *self.shape)))
            raise AdvgeomError(f"{name} has shape {tuple(x.shape)}, but needs ({wanted}). Reshape it.")
        return x

    def as_centres(self, centre: Any, n: int) -> Tensor:
        """Return `n` flat centres from one stimulus, one per row, or None for the origin."""
        x = torch.zeros(self.shape) if centre is None else as_tensor(centre, "centre")
        if x.shape == self.shape:
            x = x[None]
        x = self.as_stimuli(x, "centre", 1 if x.shape[:1] == (1,) else n)
        return self.flatten(x).expand(n, -1)

    def _placement(self, sample: Tensor) -> tuple[torch.device, torch.dtype]:
        """Ask the model behind a view, since a view of a function has no weights to tell by."""
        return placement(model_behind(self.model), sample)

    def _responses(self, stimuli: Tensor) -> Tensor:
        """Run one batch, and check that the output holds real responses."""
        n = len(stimuli)
        output = self.run(stimuli.reshape(n, *self.shape))
        if self.output is not None:
            output = select(output, n, self.output)
        if isinstance(output, np.ndarray):
            output = as_tensor(output, "The response")
        if not isinstance(output, Tensor):
            got = type(output).__name__
        elif output.shape[:1] != (n,) or output.is_complex() or not output.numel():
            got = f"{output.dtype} of shape {tuple(output.shape)}"
        else:
            return output.reshape(n, -1)
        raise AdvgeomError(
            f"For {n} stimuli the function returns {got}, not real responses of shape ({n}, neurons). "
            "Wrap it in a function that picks them, or use response.at_layer or response.margins."
        )

    def _differences(self, stimulus: Tensor, unit: Tensor) -> Tensor:
        precision = max(self.precision, torch.finfo(self.dtype).eps)
        return central_differences(lambda x: self.values(x, unit.expand(len(x))), stimulus, precision)


@contextmanager
def open_response(
    response: Model, stimuli: Any, name: str, batch_size: int | None, seed: int
) -> Iterator[tuple[OpenResponse, Tensor]]:
    """Borrow a response function, and yield it with the checked `stimuli` that show which inputs it takes.

    `name` is what error messages call the stimuli. A response that is open already only gets a new
    random stream.
    """
    if isinstance(response, OpenResponse):
        require_count("seed", seed, 0)
        opened = response if batch_size is None else response.with_batch_size(batch_size)
        with seeded(seed):
            yield opened, opened.as_stimuli(stimuli, name)
        return
    x = as_inputs(stimuli, name)
    with borrowed(model_behind(unwrapped(response)), seed) as loan:
        yield OpenResponse(response, loan, x, batch_size, arrays=isinstance(stimuli, np.ndarray)), x


def central_differences(function: Callable[[Tensor], Tensor], point: Tensor, precision: float) -> Tensor:
    """Estimate the gradient at one flat point as (f(x + h e_i) - f(x - h e_i)) / 2h.

    `function` maps rows to one value each. The step h is the cube root of its `precision`, times the
    length of the point, which balances the error of rounding against that of the formula.
    """
    if len(point) > MAX_DIFFERENCED:
        raise AdvgeomError(
            f"The response has no gradient, and {len(point)} features are too many for finite differences "
            f"(at most {MAX_DIFFERENCED}). Pass a differentiable function, or smaller stimuli."
        )
    size = precision ** (1 / 3) * (float(point.norm()) or 1)
    steps = torch.eye(len(point)).to(point) * size
    return (function(point + steps) - function(point - steps)) / (2 * size)


def _given_arrays(function: Callable[[Any], Any]) -> Model:
    """Wrap a function of NumPy arrays so that it takes tensors."""
    return lambda x: function(x.cpu().numpy())
