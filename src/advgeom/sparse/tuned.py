"""Handing tensors to the CPU kernels, and deciding when that is faster than the tensor code."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from advgeom.core.kernels import over_rows
from advgeom.sparse import dynamics, kernel_convolution, kernel_lasso, kernel_steps
from advgeom.sparse.dictionaries import Convolution, Dictionary, pad_last
from advgeom.sparse.dynamics import Rule, Run, Schedule
from advgeom.sparse.lanes import LANES, correlate

MAX_NEURONS = 8192  # the Gram matrix then takes 256 MB
MAX_FILTER_VALUES = 1 << 17  # larger filter banks leave the cache
DENSE_BATCH = (
    32  # from here on, a matrix product does about two multiplications in the time of the kernel's one
)


def fits(dictionary: Dictionary) -> bool:
    """Whether the kernels for dense dictionaries apply."""
    weight = dictionary.weight
    return weight.is_cpu and not isinstance(dictionary, Convolution) and len(weight) <= MAX_NEURONS


def run(dictionary: Dictionary, schedule: Schedule, x: Tensor, keep: bool) -> Run:
    """`dynamics.run`, by the fastest way."""
    if fits(dictionary) and (result := _run_dense(dictionary, schedule, x, keep)):
        return result
    if x.is_cpu and isinstance(dictionary, Convolution) and dictionary.atoms.numel() <= MAX_FILTER_VALUES:
        return _run_convolution(dictionary, schedule, x, keep)
    return dynamics.run(dictionary, schedule, x, keep)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def _with_drives(
    dictionary: Dictionary, x: np.ndarray, then: Callable[[int, int, np.ndarray], None]
) -> Tensor:
    """Fill a padded array with W x, and in the same thread hand each span of its rows on."""
    (n, inputs), panels = x.shape, dictionary.panels.numpy()
    result = torch.empty(n, len(panels) * LANES, dtype=dictionary.weight.dtype)
    drives, taps = result.numpy(), np.arange(inputs, dtype=np.uint64)

    def span(start: int, stop: int) -> None:
        bases = np.arange(start * inputs, stop * inputs, inputs, dtype=np.uint64)
        correlate(x.reshape(-1), bases, taps, panels, drives[start:stop])
        then(start, stop, drives)

    over_rows(span, n, grain=2)
    return result[:, : len(dictionary.weight)].contiguous()


def _run_dense(dictionary: Dictionary, schedule: Schedule, x: Tensor, keep: bool) -> Run | None:
    """None if the codes turn out so dense that matrix products are faster."""
    rule, steps, step, _ = schedule
    inputs, gram, norms = _array(x), dictionary.gram.numpy(), dictionary.norms.numpy()
    n, neurons = len(x), len(gram)
    products = steps * neurons * (min(neurons, 2 * x.shape[1]) + 128)
    budget = products / 2 if n >= DENSE_BATCH else math.inf
    energies, sizes = np.zeros((n, steps + 1), gram.dtype), np.full(n, -1)
    members = np.empty((n, neurons), np.uint16)
    masks = np.zeros((n, neurons // LANES if keep else 0, steps + 1), np.int64)

    def span(start: int, stop: int, codes: np.ndarray) -> None:
        results = codes, energies, members, sizes, masks
        kernel_steps.run(start, stop, inputs, gram, norms, tuple(rule), step, budget, *results)

    code = _with_drives(dictionary, inputs, span)
    if sizes.min(initial=0) < 0:
        return None
    most = sizes.max(initial=0)
    kept = (members[:, :most].copy(), sizes, masks[:, : -(-most // LANES)].copy()) if keep else ()
    return Run(code, torch.from_numpy(energies), tuple(map(torch.from_numpy, kept)), _pull_back_dense)


def _pull_back_dense(
    dictionary: Dictionary, schedule: Schedule, slopes: Tensor, shape: torch.Size, *kept: Tensor
) -> Tensor:
    gram, atoms = dictionary.gram.numpy(), dictionary.atoms.numpy()
    out = np.zeros((len(slopes), atoms.shape[1]), atoms.dtype)
    arguments = _array(slopes), gram, atoms, schedule.step, *map(_array, kept), out
    over_rows(kernel_steps.pull_back, len(out), *arguments, grain=2)
    return torch.from_numpy(out)[:, : shape[0]]


def _layout(dictionary: Convolution, shape: torch.Size) -> tuple[tuple[np.ndarray, ...], tuple[int, ...]]:
    """Where each position and tap lies in a flat padded image, and which pixels are real; and the code's sides."""
    inside = _framed(dictionary, dictionary.weight.new_ones(shape)).numpy()
    index = np.arange(inside.size, dtype=np.uint64).reshape(inside.shape)
    windows = np.lib.stride_tricks.sliding_window_view(index, dictionary.weight.shape[1:])
    bases = windows[0, :: dictionary.stride[0], :: dictionary.stride[1], 0, 0, 0]
    return (bases.flatten(), windows[0, 0, 0].flatten(), inside.reshape(-1)), bases.shape


def _framed(dictionary: Convolution, images: Tensor, sign: int = 1) -> Tensor:
    """With the padding added, or with sign -1 removed."""
    down, across = (sign * side for side in dictionary.padding)
    return functional.pad(images, (across, across, down, down))


def _run_convolution(dictionary: Convolution, schedule: Schedule, x: Tensor, keep: bool) -> Run:
    rule, steps, step, _ = schedule
    (layout, sides), n, width = _layout(dictionary, x.shape[1:]), len(x), len(dictionary.atoms)
    codes, energies = x.new_empty(n, math.prod(sides), width), x.new_empty(n, steps + 1)
    masks = torch.empty(n, steps, math.prod(sides) * width // LANES if keep else 0, dtype=torch.int64)
    inputs = map(_array, (_framed(dictionary, x).flatten(1), dictionary.atoms, dictionary.panels))
    results = codes.numpy(), energies.numpy(), masks.numpy()
    over_rows(kernel_convolution.run, n, *inputs, layout, tuple(rule), step, *results)
    code = (
        codes[:, :, : len(dictionary.weight)]
        .mT.unflatten(2, sides)
        .clone(memory_format=torch.contiguous_format)
    )
    return Run(code, energies, (masks,), _pull_back_convolution)


def _pull_back_convolution(
    dictionary: Convolution, schedule: Schedule, slopes: Tensor, shape: torch.Size, masks: Tensor
) -> Tensor:
    out = _framed(dictionary, slopes.new_zeros(len(slopes), *shape)).contiguous()
    inputs = map(_array, (pad_last(slopes.flatten(2).mT), dictionary.atoms, dictionary.panels))
    arguments = *inputs, _layout(dictionary, shape)[0], schedule.step, masks.numpy(), out.flatten(1).numpy()
    over_rows(kernel_convolution.pull_back, len(out), *arguments)
    return _framed(dictionary, out, -1)


def _room(dictionary: Dictionary) -> int:
    """Enough places for any support, with a few to spare for atoms that are on their way out."""
    return (min(dictionary.weight.shape) + 3) // LANES * LANES + LANES


def lasso(dictionary: Dictionary, rule: Rule, x: Tensor, sweeps: int, exact: bool) -> tuple[Tensor, bool]:
    """Codes after that many sweeps of coordinate descent, made `exact` on request; and whether that worked."""
    problem, settled = (dictionary.gram.numpy(), rule.threshold, rule.signed), np.ones(len(x), bool)

    def span(start: int, stop: int, codes: np.ndarray) -> None:
        rows = codes[start:stop]
        drives = rows.copy()
        kernel_lasso.descend(drives, *problem, sweeps, rows)
        if exact:
            kernel_lasso.finish(drives, *problem, _room(dictionary), rows, settled[start:stop])

    return _with_drives(dictionary, _array(x), span), bool(settled.all())


def solve_on_support(dictionary: Dictionary, code: Tensor, sides: Tensor) -> Tensor:
    out = torch.zeros_like(code, memory_format=torch.contiguous_format)
    arguments = _array(code), dictionary.gram.numpy(), _room(dictionary), _array(sides), out.numpy()
    over_rows(kernel_lasso.solve, len(code), *arguments, grain=2)
    return out
