"""Handing tensors to the CPU kernels, and deciding when that is faster than the tensor code."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from advgeom.core.kernels import over_rows
from advgeom.sparse import dynamics
from advgeom.sparse._kernels import convolution_steps, dense_steps, lasso
from advgeom.sparse._kernels.simd import LANES, correlate
from advgeom.sparse.dictionaries import Convolution, Dictionary, pad_last
from advgeom.sparse.dynamics import Rule, Run, Schedule

MAX_NEURONS = 8192  # the Gram matrix then takes 256 MB
MAX_FILTER_VALUES = 1 << 17  # larger filter banks leave the cache
DENSE_BATCH = 32  # from this many rows on, dense codes are faster by matrix products
DENSE_SPEEDUP = 2  # multiplications of a matrix product in the time of one in the kernel
STEP_OVERHEAD = 128  # the tensor code's elementwise work per neuron and step, in multiplications
ROUGH_TURNS = 24  # of the active-set method while learning, after which a code stays rough


def has_dense_kernels(dictionary: Dictionary) -> bool:
    """Say whether the kernels for dense dictionaries apply."""
    weight = dictionary.weight
    return weight.is_cpu and not isinstance(dictionary, Convolution) and len(weight) <= MAX_NEURONS


def run(dictionary: Dictionary, schedule: Schedule, x: Tensor, for_backward: bool) -> Run:
    """Compute `dynamics.run` by a kernel if one applies, and otherwise by that tensor code itself."""
    result = _run_dense(dictionary, schedule, x, for_backward) if has_dense_kernels(dictionary) else None
    if result is not None:
        return result
    if x.is_cpu and isinstance(dictionary, Convolution) and dictionary.atoms.numel() <= MAX_FILTER_VALUES:
        return _run_convolution(dictionary, schedule, x, for_backward)
    return dynamics.run(dictionary, schedule, x, for_backward)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def _in_chunks(function: Callable[..., Any], n: int, *arguments: Any, least: int = 4) -> None:
    """Let threads take turns at `function(start, stop, *arguments)`, until it returns True or the rows end.

    Halving the rows would leave one thread idle: inputs differ in cost, and after each of torch's own
    operations its workers spin for some milliseconds, which slows whoever shares their core.
    """
    size = max(1, min(least, n // 2), least * min(4, n // (16 * least)))
    starts = iter(range(0, n, size))

    def drain(*_: int) -> None:
        try:
            any(function(start, min(start + size, n), *arguments) for start in starts)
        finally:
            deque(starts, 0)  # the other threads stop too

    over_rows(drain, n, grain=size)


def _with_drives(
    dictionary: Dictionary, x: np.ndarray, then: Callable[[int, int, np.ndarray], Any]
) -> Tensor:
    """Fill a padded array with W x, and in the same thread hand each chunk of its rows on."""
    n, inputs = x.shape
    panels = dictionary.panels.numpy()
    neurons = len(dictionary.weight)
    result = torch.empty(n, len(panels) * LANES, dtype=dictionary.weight.dtype, device="cpu")
    drives = result.numpy()
    taps = np.arange(inputs, dtype=np.uint64)
    bases = np.arange(0, n * inputs, inputs, dtype=np.uint64)

    def chunk(start: int, stop: int) -> Any:
        correlate(x.reshape(-1), bases[start:stop], taps, panels, drives[start:stop])
        return then(start, stop, drives)

    _in_chunks(chunk, n)
    # Never a view: autograd would forbid the next layer to work in place.
    return result if result.shape[1] == neurons else torch.from_numpy(drives[:, :neurons].copy())


def _run_dense(dictionary: Dictionary, schedule: Schedule, x: Tensor, for_backward: bool) -> Run | None:
    """Run the dense kernel. Return None if the first codes are so dense that matrix products are faster."""
    rule, steps, step, _ = schedule
    inputs = _array(x)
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
        work = dense_steps.run(start, stop, inputs, gram, norms, tuple(rule), step, *results)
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
    return Run(code, torch.from_numpy(energies), tuple(map(torch.from_numpy, saved)), _dense_input_gradient)


def _dense_input_gradient(
    dictionary: Dictionary, schedule: Schedule, code_gradient: Tensor, shape: torch.Size, *saved: Tensor
) -> Tensor:
    gram = dictionary.gram.numpy()
    atoms = dictionary.atoms.numpy()
    out = np.zeros((len(code_gradient), atoms.shape[1]), atoms.dtype)
    arguments = _array(code_gradient), gram, atoms, schedule.step, *map(_array, saved), out
    _in_chunks(dense_steps.input_gradient, len(out), *arguments)
    return torch.from_numpy(out)[:, : shape[0]]


def _layout(dictionary: Convolution, shape: torch.Size) -> tuple[tuple[np.ndarray, ...], tuple[int, ...]]:
    """Describe a flat padded image for the kernels, and return that with the code's height and width.

    The description is the offset of each position, the offsets of an atom's taps from there, and a mask of
    the pixels that are not padding.
    """
    inside = _pad_images(dictionary, dictionary.weight.new_ones(shape)).numpy()
    index = np.arange(inside.size, dtype=np.uint64).reshape(inside.shape)
    windows = np.lib.stride_tricks.sliding_window_view(index, dictionary.weight.shape[1:])
    bases = windows[0, :: dictionary.stride[0], :: dictionary.stride[1], 0, 0, 0]
    return (bases.flatten(), windows[0, 0, 0].flatten(), inside.reshape(-1)), bases.shape


def _pad_images(dictionary: Convolution, images: Tensor, sign: int = 1) -> Tensor:
    """Add the convolution's padding to some images, or with `sign` -1 remove it."""
    down, across = (sign * side for side in dictionary.padding)
    return functional.pad(images, (across, across, down, down))


def _run_convolution(dictionary: Convolution, schedule: Schedule, x: Tensor, for_backward: bool) -> Run:
    rule, steps, step, _ = schedule
    layout, shape_of_code = _layout(dictionary, x.shape[1:])
    n = len(x)
    width = len(dictionary.atoms)
    codes = x.new_empty(n, math.prod(shape_of_code), width)
    energies = x.new_empty(n, steps + 1)
    masks = np.empty((n, steps, math.prod(shape_of_code) if for_backward else 0, width // 8), np.uint8)
    inputs = map(_array, (_pad_images(dictionary, x).flatten(1), dictionary.atoms, dictionary.panels))
    results = codes.numpy(), energies.numpy(), _words(masks)
    _in_chunks(convolution_steps.run, n, *inputs, layout, tuple(rule), step, *results, least=1)
    code = codes[:, :, : len(dictionary.weight)].mT.unflatten(2, shape_of_code)
    code = code.clone(memory_format=torch.contiguous_format)
    used = np.ascontiguousarray(masks[..., : math.ceil(len(dictionary.weight) / 8)])
    return Run(code, energies, (torch.from_numpy(used),), _convolution_input_gradient)


def _words(masks: np.ndarray) -> np.ndarray:
    """View bytes (n, steps, positions, neurons / 8) as the kernels' words (n, steps, vectors)."""
    return masks.view(np.int64).reshape(*masks.shape[:2], masks.shape[2] * masks.shape[3] // 8)


def _convolution_input_gradient(
    dictionary: Convolution, schedule: Schedule, code_gradient: Tensor, shape: torch.Size, masks: Tensor
) -> Tensor:
    out = _pad_images(dictionary, code_gradient.new_zeros(len(code_gradient), *shape)).contiguous()
    inputs = map(_array, (pad_last(code_gradient.flatten(2).mT), dictionary.atoms, dictionary.panels))
    words = _words(_array(functional.pad(masks, (0, -masks.shape[3] % 8))))
    arguments = *inputs, _layout(dictionary, shape)[0], schedule.step, words, out.flatten(1).numpy()
    _in_chunks(convolution_steps.input_gradient, len(out), *arguments, least=1)
    return _pad_images(dictionary, out, -1)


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

    return _with_drives(dictionary, _array(x), chunk), bool(settled.all())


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

    return _with_drives(dictionary, _array(x), chunk)


def solve_on_support(dictionary: Dictionary, code: Tensor, right_side: Tensor) -> Tensor:
    """Solve G_SS z = right_side on each code's support S."""
    out = torch.zeros_like(code, memory_format=torch.contiguous_format)
    arguments = (
        _array(code),
        dictionary.gram.numpy(),
        _support_capacity(dictionary),
        _array(right_side),
        out.numpy(),
    )
    _in_chunks(lasso.solve, len(code), *arguments)
    return out
