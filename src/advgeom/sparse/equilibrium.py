"""Where the dynamics come to rest: the lasso solution, its optimality gap, and its implicit gradient.

The solvers test for convergence at the rounding of float32. They could never get there in TF32, which
cuDNN uses by default, so they run in full precision.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.models.precision import full_precision
from advgeom.sparse import cpu_dispatch
from advgeom.sparse.dictionaries import Dictionary, per_row, row_sum
from advgeom.sparse.snapshots import Snapshots
from advgeom.sparse.thresholds import Rule

SWEEPS = 14  # of coordinate descent before the exact method: affects only the time
MAX_STEPS = 50_000  # after which an iterative solver gives up
CHECK_EVERY = 25  # steps between tests for convergence, each of which makes the host wait for a GPU
EXPECTED_STEPS = 100  # of an iterative solver, which decides whether a Gram matrix repays itself
GAIN_MARGIN = 1.1  # the gain is estimated from below, and FISTA needs a step of at most its inverse


@full_precision()
def optimality(dictionary: Dictionary, rule: Rule, x: Tensor, code: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the energy, the duality gap, and the potentials at which this code would rest.

    The gap bounds how far the energy is above its minimum. The dual point is the residual r, scaled
    by s until it is feasible: gap = (1 - s)^2 |r|^2 / 2 + threshold |a|_1 - s a.(W r).
    """
    residual = x - dictionary.synthesise(code, x.shape[1:])
    residual_drive = dictionary.analyse(residual)
    error = row_sum(residual.square()) / 2
    cost = rule.cost(code)
    strongest = rule.excitation(residual_drive).flatten(1).amax(1)
    scale = torch.where(strongest > rule.threshold, rule.threshold / strongest, 1)
    gap = ((1 - scale) ** 2 * error + cost - scale * row_sum(code * residual_drive)).clamp_min(0)
    return error + cost, torch.full_like(gap, torch.nan) if rule.hard else gap, code + residual_drive


def fista(dictionary: Dictionary, rule: Rule, x: Tensor) -> Iterator[Tensor]:
    """Yield the iterates of FISTA (Beck and Teboulle 2009). A row's momentum restarts when it turns back."""
    drive = dictionary.analyse(x)
    inhibit = dictionary.inhibition(x.shape[1:], EXPECTED_STEPS * len(x))
    step = 1 / (GAIN_MARGIN * dictionary.gain or 1)
    shrink = rule._replace(threshold=rule.threshold * step).code
    code = torch.zeros_like(drive)
    ahead = torch.zeros_like(drive)  # the code extrapolated by its momentum
    age = x.new_zeros(len(x))  # steps since each row's last restart
    while True:
        before = code
        code = shrink(ahead.add(drive - inhibit(ahead), alpha=step))
        move = code - before
        age = torch.where(row_sum((ahead - code) * move) > 0, 0, age + 1)
        ahead = code.addcmul(move, per_row(age / (age + 3), move))
        yield code


def solve(dictionary: Dictionary, rule: Rule, x: Tensor) -> Tensor:
    """Return the codes of least energy, or raise if they cannot be reached."""
    if cpu_dispatch.has_dense_kernels(dictionary, rule):
        code, settled = cpu_dispatch.exact_lasso(dictionary, rule, x, SWEEPS)
    else:
        code, settled = _solve_by_fista(dictionary, rule, x)
    if not settled or not code.sum().isfinite():
        raise AdvgeomError(
            f"The LCA's equilibrium was not reached in {x.dtype}: the threshold ({rule.threshold:g}) is tiny "
            "beside the inputs, or atoms nearly coincide. Raise the threshold, use float64, or set steps."
        )
    return code


@full_precision()
def _solve_by_fista(dictionary: Dictionary, rule: Rule, x: Tensor) -> tuple[Tensor, bool]:
    """Return the codes, and whether all have converged.

    Each row stops when its gap is a small share of its energy, or is down to rounding error.
    """
    eps = torch.finfo(x.dtype).eps
    result = dictionary.analyse(x)
    done = x.new_zeros(len(x), dtype=torch.bool)
    noise = 8 * eps * row_sum(x.square())
    for code in islice(fista(dictionary, rule, x), CHECK_EVERY, MAX_STEPS, CHECK_EVERY):
        energy, gap, _ = optimality(dictionary, rule, x, code)
        result = torch.where(per_row(done, code), result, code)
        done |= ~(gap > eps ** (2 / 3) * energy + noise)
        if done.all():
            return result, True
    return result, False


@full_precision()
def _conjugate_gradients(
    dictionary: Dictionary, rule: Rule, code: Tensor, right_side: Tensor, shape: torch.Size
) -> Tensor:
    """Solve G_SS z = right_side on each code's support S, with a ridge at the level of rounding."""
    eps = torch.finfo(code.dtype).eps
    support = code != 0
    inhibit = dictionary.inhibition(shape, EXPECTED_STEPS * len(code))
    solution = torch.zeros_like(right_side)
    residual = right_side * support
    direction = residual
    size = row_sum(residual.square())
    enough = size * (10 * eps) ** 2
    for t in range(MAX_STEPS):
        going = size > enough
        if t % CHECK_EVERY == 0 and not going.any():
            break
        image = inhibit(direction) * support + eps * dictionary.gain * direction
        if rule.group_size > 1:
            image += rule.curvature(code, direction)
        length = per_row(torch.where(going, size / row_sum(direction * image), 0), code)
        solution = solution + length * direction
        residual = residual - length * image
        before = size
        size = row_sum(residual.square())
        direction = residual + per_row(torch.where(going, size / before, 0), code) * direction
    return solution


class Equilibrium(torch.autograd.Function):
    """The code of least energy, with the gradient that the implicit function theorem gives.

    On the code's support S it satisfies G_SS a = (W x)_S - threshold sign(a), and that is differentiated.
    With groups, the penalty's own curvature adds to G_SS in every system below.
    """

    @staticmethod
    def forward(x: Tensor, weight: Tensor, snapshots: Snapshots, rule: Rule) -> Tensor:
        return solve(snapshots.get(weight), rule, x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, ctx.snapshots, ctx.rule = inputs
        ctx.save_for_backward(x, weight, output)

    @staticmethod
    def backward(ctx: Any, code_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, code = ctx.saved_tensors
        dictionary = ctx.snapshots.build(weight)
        shape = x.shape[1:]
        at = code if ctx.rule.group_size > 1 else code.detach()  # without groups only its support matters
        solved = _OnSupport.apply(code_gradient, weight, at, ctx.snapshots, ctx.rule, shape)
        by_input = dictionary.synthesise(solved, shape)
        by_weight = None
        if ctx.needs_input_grad[1]:
            residual = x - dictionary.synthesise(code, shape)
            by_weight = dictionary.correlate(solved, residual) - dictionary.correlate(code, by_input)
        return by_input, by_weight, None, None

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        return _vmap_by_loop(Equilibrium, info.batch_size, axes, inputs)


class _OnSupport(torch.autograd.Function):
    """The solution of G_SS z = right_side on each code's support, differentiable for higher derivatives."""

    @staticmethod
    def forward(
        right_side: Tensor, weight: Tensor, code: Tensor, snapshots: Snapshots, rule: Rule, shape: torch.Size
    ) -> Tensor:
        dictionary = snapshots.get(weight)
        if cpu_dispatch.has_dense_kernels(dictionary, rule):
            return cpu_dispatch.solve_on_support(dictionary, code, right_side)
        return _conjugate_gradients(dictionary, rule, code, right_side, shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, weight, code, ctx.snapshots, ctx.rule, ctx.shape = inputs
        ctx.save_for_backward(weight, code, output)

    @staticmethod
    def backward(ctx: Any, code_gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, code, first = ctx.saved_tensors
        dictionary = ctx.snapshots.build(weight)
        second = _OnSupport.apply(code_gradient, weight, code, ctx.snapshots, ctx.rule, ctx.shape)
        pairs = (first, second), (second, first)
        halves = [dictionary.correlate(a, dictionary.synthesise(b, ctx.shape)) for a, b in pairs]
        by_code = None
        if ctx.rule.group_size > 1:
            by_code = -torch.func.grad(lambda at: (second * ctx.rule.curvature(at, first)).sum())(code)
        return second, -halves[0] - halves[1], by_code, None, None, None

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        return _vmap_by_loop(_OnSupport, info.batch_size, axes, inputs)


def _vmap_by_loop(
    function: Any, n: int, axes: tuple[Any, ...], inputs: tuple[Any, ...]
) -> tuple[Tensor, int]:
    """Apply an autograd function to each slice in turn, which is all that `torch.func.vmap` needs."""
    pairs = list(zip(inputs, axes, strict=True))
    calls = (
        [value.select(axis, i) if isinstance(axis, int) else value for value, axis in pairs] for i in range(n)
    )
    return torch.stack([function.apply(*arguments) for arguments in calls]), 0
