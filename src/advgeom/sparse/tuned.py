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


def _in_chunks(function: Callable[..., Any], n: int, *arguments: Any, least: int = 4) -> None:
    """Threads take turns at `function(start, stop, *arguments)`, until it returns True or the rows end.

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
    (n, inputs), panels, neurons = x.shape, dictionary.panels.numpy(), len(dictionary.weight)
    result = torch.empty(n, len(panels) * LANES, dtype=dictionary.weight.dtype, device="cpu")
    drives, taps = result.numpy(), np.arange(inputs, dtype=np.uint64)
    bases = np.arange(0, n * inputs, inputs, dtype=np.uint64)

    def chunk(start: int, stop: int) -> Any:
        correlate(x.reshape(-1), bases[start:stop], taps, panels, drives[start:stop])
        return then(start, stop, drives)

    _in_chunks(chunk, n)
    # Never a view: autograd would forbid the next layer to work in place.
    return result if result.shape[1] == neurons else torch.from_numpy(drives[:, :neurons].copy())


def _run_dense(dictionary: Dictionary, schedule: Schedule, x: Tensor, keep: bool) -> Run | None:
    """None if the first codes turn out so dense that matrix products are faster."""
    rule, steps, step, _ = schedule
    inputs, gram, norms = _array(x), dictionary.gram.numpy(), dictionary.norms.numpy()
    n, neurons = len(x), len(gram)
    budget = steps * neurons * (min(neurons, 2 * x.shape[1]) + 128) / 2 if n >= DENSE_BATCH else math.inf
    energies, sizes = np.zeros((n, steps + 1), gram.dtype), np.full(n, -1)
    members = np.empty((n, neurons), np.uint16)
    masks = np.zeros((n, neurons // LANES if keep else 0, steps + 1), np.int64)
    excess = 0.0

    def chunk(start: int, stop: int, codes: np.ndarray) -> bool:
        nonlocal excess
        results = codes, energies, members, sizes, masks
        work = kernel_steps.run(start, stop, inputs, gram, norms, tuple(rule), step, *results)
        excess += work - budget * (stop - start)
        return excess > budget * stop / 8 and stop < n / 3

    code = _with_drives(dictionary, inputs, chunk)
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
    _in_chunks(kernel_steps.pull_back, len(out), *arguments)
    return torch.from_numpy(out)[:, : shape[0]]


def _layout(dictionary: Convolution, shape: torch.Size) -> tuple[tuple[np.ndarray, ...], tuple[int, ...]]:
    """Where positions and taps lie in a flat padded image, which pixels are real; and the code's sides."""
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
    masks = np.empty((n, steps, math.prod(sides) if keep else 0, width // 8), np.uint8)
    inputs = map(_array, (_framed(dictionary, x).flatten(1), dictionary.atoms, dictionary.panels))
    results = codes.numpy(), energies.numpy(), _words(masks)
    _in_chunks(kernel_convolution.run, n, *inputs, layout, tuple(rule), step, *results, least=1)
    code = (
        codes[:, :, : len(dictionary.weight)]
        .mT.unflatten(2, sides)
        .clone(memory_format=torch.contiguous_format)
    )
    used = np.ascontiguousarray(masks[..., : -(-len(dictionary.weight) // 8)])
    return Run(code, energies, (torch.from_numpy(used),), _pull_back_convolution)


def _words(masks: np.ndarray) -> np.ndarray:
    """Bytes (n, steps, positions, neurons / 8) as the kernels' words (n, steps, vectors)."""
    return masks.view(np.int64).reshape(*masks.shape[:2], masks.shape[2] * masks.shape[3] // 8)


def _pull_back_convolution(
    dictionary: Convolution, schedule: Schedule, slopes: Tensor, shape: torch.Size, masks: Tensor
) -> Tensor:
    out = _framed(dictionary, slopes.new_zeros(len(slopes), *shape)).contiguous()
    inputs = map(_array, (pad_last(slopes.flatten(2).mT), dictionary.atoms, dictionary.panels))
    words = _words(_array(functional.pad(masks, (0, -masks.shape[3] % 8))))
    arguments = *inputs, _layout(dictionary, shape)[0], schedule.step, words, out.flatten(1).numpy()
    _in_chunks(kernel_convolution.pull_back, len(out), *arguments, least=1)
    return _framed(dictionary, out, -1)


def _room(dictionary: Dictionary) -> int:
    """Enough places for any support, with a few to spare for atoms that are on their way out."""
    return (min(dictionary.weight.shape) + 3) // LANES * LANES + LANES


def lasso(
    dictionary: Dictionary, rule: Rule, x: Tensor, sweeps: int, most: int | None = None
) -> tuple[Tensor, bool]:
    """Codes by sweeps of coordinate descent, made exact; and whether that worked.

    With `most`, only codes of at most that many atoms are made exact, and only if that is quick.
    """
    problem, settled = (dictionary.gram.numpy(), rule.threshold, rule.signed), np.ones(len(x), bool)
    room = _room(dictionary)

    def chunk(start: int, stop: int, codes: np.ndarray) -> None:
        rows = codes[start:stop]
        drives = rows.copy()
        kernel_lasso.descend(drives, *problem, sweeps, rows)
        if most is None:
            kernel_lasso.finish(drives, *problem, room, 100 + 10 * room, rows, settled[start:stop])
            return
        # Atoms that nearly coincide can keep a row from settling. It then stays rough.
        few = np.flatnonzero(np.count_nonzero(rows, axis=1) <= most)
        exact, done = rows[few], np.empty(len(few), bool)
        kernel_lasso.finish(drives[few], *problem, room, 24, exact, done)
        rows[few[done]] = exact[done]

    return _with_drives(dictionary, _array(x), chunk), bool(settled.all())


def solve_on_support(dictionary: Dictionary, code: Tensor, sides: Tensor) -> Tensor:
    out = torch.zeros_like(code, memory_format=torch.contiguous_format)
    arguments = _array(code), dictionary.gram.numpy(), _room(dictionary), _array(sides), out.numpy()
    _in_chunks(kernel_lasso.solve, len(code), *arguments)
    return out
