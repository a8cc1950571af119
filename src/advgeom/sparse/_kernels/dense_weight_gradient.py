"""The gradient of the Euler steps with respect to a dense dictionary's weights.

`step_gradients.py` has the formula. The codes were not stored, so the steps run again here.
"""

import numpy as np
from numpy import ndarray

from advgeom.core.kernels import kernel, subroutine


@kernel
def sums(
    start: int,
    stop: int,
    drives: ndarray,
    code_gradient: ndarray,
    gram: ndarray,
    rule: tuple,
    step: float,
    steps: int,
    members: ndarray,
    sizes: ndarray,
    summed: ndarray,
    products: ndarray,
) -> None:
    """Add up g_t for each row into `summed`, and a_t^T g_t for all rows into `products`.

    Each row runs on its working set from the forward pass, outside which no neuron ever fired.
    """
    for row in range(start, stop):
        own = members[row, : sizes[row]]
        block = np.empty((len(own), len(own)), gram.dtype)
        drive, adjoint = np.empty(len(own), gram.dtype), np.empty(len(own), gram.dtype)
        for j in range(len(own)):
            drive[j], adjoint[j] = drives[row, own[j]], code_gradient[row, own[j]]
            for k in range(len(own)):
                block[j, k] = gram[own[j], own[k]]
        codes = _codes_by_step(drive, block, rule, gram.dtype.type(step), steps)
        total, pairs = _adjoint_sums(codes, adjoint, block, gram.dtype.type(step))
        for j in range(len(own)):
            summed[row, own[j]] = total[j]
            for k in range(len(own)):
                products[own[j], own[k]] += pairs[j, k]


@subroutine
def _codes_by_step(drive: ndarray, gram: ndarray, rule: tuple, step: float, steps: int) -> ndarray:
    """Run `dynamics.euler_steps` for one input, and return the code at the start and after each step."""
    threshold, signed, hard = drive.dtype.type(rule[0]), rule[1], rule[2]
    cut = drive.dtype.type(0 if hard else threshold)
    codes = np.zeros((steps + 1, len(drive)), drive.dtype)
    u = np.zeros(len(drive), drive.dtype)
    for t in range(steps):
        code = codes[t]
        for k in range(len(u)):
            u[k] += step * (drive[k] + code[k] - u[k])
        for j in range(len(u)):
            if code[j] != 0:
                for k in range(len(u)):
                    u[k] -= step * code[j] * gram[j, k]
        for k in range(len(u)):
            if u[k] > threshold:
                codes[t + 1, k] = u[k] - cut
            elif signed and u[k] < -threshold:
                codes[t + 1, k] = u[k] + cut
    return codes


@subroutine
def _adjoint_sums(codes: ndarray, adjoint: ndarray, gram: ndarray, step: float) -> tuple[ndarray, ndarray]:
    """Run the adjoint of `dynamics.input_gradient`, and return the sums of g_t and of a_t^T g_t."""
    size = len(adjoint)
    total, pairs = np.zeros(size, gram.dtype), np.zeros((size, size), gram.dtype)
    back = np.empty(size, gram.dtype)
    for k in range(size):
        adjoint[k] *= codes[-1, k] != 0
    for t in range(len(codes) - 2, -1, -1):
        for j in range(size):
            value, back[j] = codes[t, j], 0
            if value != 0:
                inhibition = gram.dtype.type(0)
                for k in range(size):
                    inhibition += gram[j, k] * adjoint[k]
                    pairs[j, k] += value * adjoint[k]
                back[j] = adjoint[j] - inhibition
        for k in range(size):
            total[k] += adjoint[k]
            adjoint[k] += step * (back[k] - adjoint[k])
    return total, pairs
