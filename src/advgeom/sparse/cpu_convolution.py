"""Handing a convolutional dictionary's images and codes to the CPU kernels, in the layout that they take."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from advgeom.sparse._kernels import convolution_steps
from advgeom.sparse._kernels.simd import LANES, PANEL, SHORT
from advgeom.sparse.cpu_threads import as_array, in_chunks, summed_over_threads
from advgeom.sparse.dictionaries import Convolution, pad_last
from advgeom.sparse.dynamics import Run, Schedule


@dataclass(frozen=True)
class _Geometry:
    """Converts images of one shape, and their codes, to and from the kernels' flat rows.

    Positions go down each column before they go across. Neighbours in a column overlap by whole short
    vectors, which a processor can read back at once after it has written them.
    """

    dictionary: Convolution
    shape: torch.Size

    @cached_property
    def windows(self) -> np.ndarray:
        """The flat index of each pixel under each position, as (across, down, height, width, channels)."""
        channels, height, width = self.dictionary.weight.shape[1:]
        sides = [side + 2 * pad for side, pad in zip(self.shape[1:], self.dictionary.padding, strict=True)]
        index = np.arange(math.prod(sides) * channels, dtype=np.uint64).reshape(*sides, channels)
        windows = np.lib.stride_tricks.sliding_window_view(index, (height, width, channels))
        return windows[:: self.dictionary.stride[0], :: self.dictionary.stride[1], 0].swapaxes(0, 1)

    @property
    def layout(self) -> tuple[np.ndarray, ...]:
        """The arrays that `convolution_steps` describes."""
        taps = self.windows[0, 0].reshape(self.windows.shape[2], -1)
        inside = self.flat_images(self.dictionary.weight.new_ones(1, *self.shape))[0]
        return self.windows[:, :, 0, 0, 0].flatten(), taps.flatten(), taps[:, ::SHORT].flatten(), inside

    @property
    def width(self) -> int:
        """The padded number of neurons at one position."""
        return len(self.dictionary.panels) * PANEL

    @property
    def code_size(self) -> int:
        """The length of a flat code, before its padding to whole vectors."""
        return math.prod(self.windows.shape[:2]) * self.width

    def flat_images(self, x: Tensor) -> np.ndarray:
        """Pad and flatten images, with room after each for the last short vector."""
        down, across = self.dictionary.padding
        padded = functional.pad(x.permute(0, 2, 3, 1), (0, 0, across, across, down, down))
        return as_array(functional.pad(padded.flatten(1), (0, SHORT)))

    def images(self, rows: np.ndarray) -> Tensor:
        """Undo `flat_images`."""
        channels, height, width = self.shape
        down, across = self.dictionary.padding
        padded = torch.from_numpy(rows)[:, :-SHORT].unflatten(1, (height + 2 * down, -1, channels))
        return padded[:, down : down + height, across : across + width].permute(0, 3, 1, 2).contiguous()

    def flat_codes(self, codes: Tensor) -> np.ndarray:
        """Copy codes into flat rows."""
        return as_array(pad_last(pad_last(codes.permute(0, 3, 2, 1), PANEL).flatten(1)).clone())

    def codes(self, rows: np.ndarray) -> Tensor:
        """Undo `flat_codes`."""
        codes = torch.from_numpy(rows)[:, : self.code_size].unflatten(
            1, (*self.windows.shape[:2], self.width)
        )
        used = codes[..., : len(self.dictionary.weight)]
        return used.permute(0, 3, 2, 1).clone(memory_format=torch.contiguous_format)

    def weights(self, atoms: Tensor) -> Tensor:
        """Give an array like `Convolution.atoms` the shape of the weight."""
        _, channels, height, width = self.dictionary.weight.shape
        row = math.ceil(width * channels / SHORT) * SHORT
        rows = atoms[:, : height * row].unflatten(1, (height, row))[:, :, : width * channels]
        return rows.unflatten(2, (width, channels)).permute(0, 3, 1, 2).contiguous()


def run(dictionary: Convolution, schedule: Schedule, x: Tensor, for_backward: bool, learning: bool) -> Run:
    """Compute `dynamics.run`. If `learning`, each step's residual and active values are saved too."""
    rule, steps, step, _ = schedule
    geometry = _Geometry(dictionary, x.shape[1:])
    images = geometry.flat_images(x)
    n, words = len(x), math.ceil(geometry.code_size / LANES)
    codes = np.empty((n, words * LANES), images.dtype)
    energies = np.empty((n, steps + 1), images.dtype)
    masks = np.empty((n * for_backward, steps + 1, words), np.int64)
    residuals = np.empty((n, steps * learning, images.shape[1]), images.dtype)
    histories = [torch.from_numpy(codes[:0, 0])] * n
    problem = as_array(dictionary.atoms), as_array(dictionary.panels), geometry.layout, rule.for_kernels, step

    def chunk(start: int, stop: int) -> None:
        history = np.empty((1 + steps * learning) * codes.shape[1], images.dtype)  # mostly never touched
        for row in range(start, stop):
            marks = masks[row] if for_backward else np.empty(masks.shape[1:], np.int64)
            results = codes[row], energies[row], marks, residuals[row], history
            count = convolution_steps.run(images[row], *problem, *results)
            histories[row] = torch.from_numpy(history[:count].copy())

    in_chunks(chunk, n, least=1)
    saved = torch.from_numpy(masks), torch.from_numpy(residuals), *(histories if learning else ())
    return Run(geometry.codes(codes), torch.from_numpy(energies), saved, _input_gradient, _both_gradients)


def _input_gradient(
    dictionary: Convolution, schedule: Schedule, code_gradient: Tensor, shape: torch.Size, *saved: Tensor
) -> Tensor:
    masks, residuals = saved[:2]
    x = code_gradient.new_zeros(len(code_gradient), *shape)
    no_histories = [x.new_zeros(0)] * len(x)
    return _both_gradients(dictionary, schedule, code_gradient, x, masks, residuals[:, :0], *no_histories)[0]


def _both_gradients(
    dictionary: Convolution, schedule: Schedule, code_gradient: Tensor, x: Tensor, *saved: Tensor
) -> tuple[Tensor, Tensor]:
    masks, residuals, *histories = map(as_array, saved)
    geometry = _Geometry(dictionary, x.shape[1:])
    adjoints = geometry.flat_codes(code_gradient)
    by_input = np.zeros((len(x), residuals.shape[2]), adjoints.dtype)
    problem = as_array(dictionary.atoms), geometry.width, geometry.layout, schedule.step

    def rows(start: int, stop: int, by_weight: np.ndarray) -> None:
        for row in range(start, stop):
            forward = masks[row], residuals[row], histories[row]
            convolution_steps.gradients(adjoints[row], *problem, *forward, by_input[row], by_weight)

    by_weight = summed_over_threads(rows, len(x), dictionary.atoms)
    return schedule.step * geometry.images(by_input), schedule.step * geometry.weights(by_weight)
