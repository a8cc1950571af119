"""Handing tensors to the CPU kernels, and deciding when that is faster than the tensor code."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advgeom.sparse import cpu_convolution, dynamics
from advgeom.sparse._kernels import dense_steps, dense_weight_gradient, lasso
from advgeom.sparse._kernels.simd import LANES, PANEL, correlate
from advgeom.sparse.cpu_threads import as_array, in_chunks, summed_over_threads
from advgeom.sparse.dictionaries import Convolution, Dictionary
from advgeom.sparse.dynamics import Run, Schedule
from advgeom.sparse.thresholds import Rule

MAX_NEURONS = 8192  # the Gram matrix then takes 256 MB
MAX_FILTER_VALUES = 1 << 17  # larger filter banks leave the cache
DENSE_BATCH = 32  # from this many rows on, dense codes are faster by matrix products
DENSE_SPEEDUP = 2  # multiplications of a matrix product in the time of one in the kernel
STEP_OVERHEAD = 128  # the tensor code's elementwise work per neuron and step, in multiplications
ROUGH_TURNS = 24  # of the active-set method while learning, after which a code stays rough


def has_dense_kernels(dictionary: Dictionary, rule: Rule) -> bool:
    """Say whether the kernels for dense dictionaries apply."""
    weight = dictionary.weight
    dense = not isinstance(dictionary, Convolution) and len(weight) <= MAX_NEURONS
    return dense and weight.is_cpu and rule.group_size == 1


def run(dictionary: Dictionary, schedule: Schedule, x: Tensor, for_backward: bool, learning: bool) -> Run:
    """Compute `dynamics.run` by a kernel if one applies, and otherwise by that tensor code itself.

    `learning` says that the weights' gradient may be asked for.
    """
    dense = has_dense_kernels(dictionary, schedule.rule)
    if dense and (result := _run_dense(dictionary, schedule, x, for_backward)) is not None:
        return result
    if x.is_cpu and isinstance(dictionary, Convolution) and dictionary.weight.numel() <= MAX_FILTER_VALUES:
        return cpu_convolution.run(dictionary, schedule, x, for_backward, learning)
    return dynamics.run(dictionary, schedule, x, for_backward)


def _with_drives(
    dictionary: Dictionary, x: np.ndarray, then: Callable[[int, int, np.ndarray], Any]
) -> Tensor:
    """Fill a padded array with W x, and in the same thread hand each chunk of its rows on."""
    n, inputs = x.shape
    panels = dictionary.panels.numpy()
    neurons = len(dictionary.weight)
    result = torch.empty(n, len(panels) * PANEL, dtype=dictionary.weight.dtype, device="cpu")
    drives = result.numpy()
    taps = np.arange(inputs, dtype=np.uint64)
    bases = np.arange(0, n * inputs, inputs, dtype=np.uint64)

    def chunk(start: int, stop: int) -> Any:
        correlate(x.reshape(-1), bases[start:stop], taps, panels, drives[start:stop])
        return then(start, stop, drives)

    in_chunks(chunk, n)
    # Never a view: autograd would forbid the next layer to work in place.
    return result if result.shape[1] == neurons else torch.from_numpy(drives[:, :neurons].copy())


def _run_dense(dictionary: Dictionary, schedule: Schedule, x: Tensor, for_backward: bool) -> Run | None:
    """Run the dense kernel. Return None if the first codes are so dense that matrix products are faster."""
    rule, steps, step, _ = schedule
    inputs = as_array(x)
    gram = dictionary.gram.numpy()
    norms = dictionary.norms.numpy()
    n = len(x)
    neurons = len(gram)
    dense_cost = steps * neurons * (min(neurons, 2 * x.shape[1]) + STEP_OVERHEAD) / DENSE_SPEEDUP
    budget = dense_cost if n >= DENSE_BATCH else math.inf  # the kernel's work for one row
    energies = np.zeros((n, steps + 1), gram.dtype)
    sizes = np.full(n, -1)  # of each row's working set, once it has been run
    members = np.empty((n, neurons), np.uint16)
    masks = np.zeros((n, neurons // LANES if for_backward else 0, steps + 1), np.int64)
    excess = 0.0

    def chunk(start: int, stop: int, codes: np.ndarray) -> bool:
        nonlocal excess
        results = codes, energies, members, sizes, masks
        work = dense_steps.run(start, stop, inputs, gram, norms, rule.for_kernels, step, *results)
        excess += work - budget * (stop - start)
        # Give up only early in the batch, and only if clearly over the budget.
        return excess > budget * stop / 8 and stop < n / 3

    code = _with_drives(dictionary, inputs, chunk)
    if sizes.min(initial=0) < 0:
        return None
    most = sizes.max(initial=0)
    saved = (
        (members[:, :most].copy(), sizes, masks[:, : math.ceil(most / LANES)].copy()) if for_backward else ()
    )
    backward_passes = _dense_input_gradient, _dense_gradients
    return Run(code, torch.from_numpy(energies), tuple(map(torch.from_numpy, saved)), *backward_passes)


def _dense_input_gradient(
    dictionary: Dictionary, schedule: Schedule, code_gradient: Tensor, shape: torch.Size, *saved: Tensor
) -> Tensor:
    gram = dictionary.gram.numpy()
    atoms = dictionary.atoms.numpy()
    out = np.zeros((len(code_gradient), atoms.shape[1]), atoms.dtype)
    arguments = as_array(code_gradient), gram, atoms, schedule.step, *map(as_array, saved), out
    in_chunks(dense_steps.input_gradient, len(out), *arguments)
    return torch.from_numpy(out)[:, : shape[0]]


def _dense_gradients(
    dictionary: Dictionary, schedule: Schedule, code_gradient: Tensor, x: Tensor, *saved: Tensor
) -> tuple[Tensor, Tensor]:
    rule, steps, step, _ = schedule
    weight = dictionary.weight
    neurons = len(weight)
    summed = torch.zeros_like(code_gradient, memory_format=torch.contiguous_format)
    inputs = as_array(dictionary.analyse(x)), as_array(code_gradient), dictionary.gram.numpy()
    arguments = *inputs, rule.for_kernels, step, steps, *map(as_array, saved[:2]), summed.numpy()
    products = summed_over_threads(
        lambda start, stop, out: dense_weight_gradient.sums(start, stop, *arguments, out),
        len(x),
        dictionary.gram[:neurons, :neurons].contiguous(),
    )
    by_weight = dictionary.correlate(summed, x) - dictionary.synthesise(products + products.T, x.shape[1:])
    return step * dictionary.synthesise(summed, x.shape[1:]), step * by_weight


def _support_capacity(dictionary: Dictionary) -> int:
    """Return enough places for any support, with a few to spare for atoms that are on their way out."""
    return (min(dictionary.weight.shape) + 3) // LANES * LANES + LANES


def exact_lasso(dictionary: Dictionary, rule: Rule, x: Tensor, sweeps: int) -> tuple[Tensor, bool]:
    """Solve the lasso by coordinate descent and then an active-set method. Also say whether all converged."""
    problem = dictionary.gram.numpy(), rule.threshold, rule.signed
    capacity = _support_capacity(dictionary)
    turns = 100 + 10 * capacity  # enough for each atom to enter and leave several times
    settled = np.ones(len(x), bool)

    def chunk(start: int, stop: int, codes: np.ndarray) -> None:
        rows = codes[start:stop]
        drives = rows.copy()
        lasso.descend(drives, *problem, sweeps, rows)
        lasso.finish(drives, *problem, capacity, turns, rows, settled[start:stop])

    return _with_drives(dictionary, as_array(x), chunk), bool(settled.all())


def rough_lasso(dictionary: Dictionary, rule: Rule, x: Tensor, sweeps: int, exact_atoms: int) -> Tensor:
    """Approximate the lasso by coordinate descent. Codes of at most `exact_atoms` atoms are made exact.

    Atoms that nearly coincide can keep a code from converging quickly. It then stays rough.
    """
    problem = dictionary.gram.numpy(), rule.threshold, rule.signed
    capacity = _support_capacity(dictionary)

    def chunk(start: int, stop: int, codes: np.ndarray) -> None:
        rows = codes[start:stop]
        drives = rows.copy()
        lasso.descend(drives, *problem, sweeps, rows)
        sparse = np.flatnonzero(np.count_nonzero(rows, axis=1) <= exact_atoms)
        exact = rows[sparse]
        settled = np.empty(len(sparse), bool)
        lasso.finish(drives[sparse], *problem, capacity, ROUGH_TURNS, exact, settled)
        rows[sparse[settled]] = exact[settled]

    return _with_drives(dictionary, as_array(x), chunk)


def solve_on_support(dictionary: Dictionary, code: Tensor, right_side: Tensor) -> Tensor:
    """Solve G_SS z = right_side on each code's support S."""
    out = torch.zeros_like(code, memory_format=torch.contiguous_format)
    arguments = (
        as_array(code),
        dictionary.gram.numpy(),
        _support_capacity(dictionary),
        as_array(right_side),
        out.numpy(),
    )
    in_chunks(lasso.solve, len(code), *arguments)
    return out
