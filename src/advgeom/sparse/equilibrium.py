"""Where the dynamics come to rest: the lasso solution, its optimality gap, and its implicit gradient."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.sparse import tuned
from advgeom.sparse.dictionaries import Dictionary, row_sum, rows_of
from advgeom.sparse.dynamics import Rule
from advgeom.sparse.snapshots import Snapshots

SWEEPS = 14  # of coordinate descent before the exact method: affects only the time
MAX_STEPS, CHECK_EVERY = 50_000, 25


def certify(dictionary: Dictionary, rule: Rule, x: Tensor, code: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The energy, the duality gap, and the potentials at which this code would rest.

    The gap bounds how far the energy is above its minimum. The dual point is the residual r, scaled
    by s until it is feasible: gap = (1 - s)^2 |r|^2 / 2 + threshold |a|_1 - s a.(W r).
    """
    residual = x - dictionary.synthesise(code, x.shape[1:])
    pull, error, cost = dictionary.analyse(residual), row_sum(residual.square()) / 2, rule.cost(code)
    strongest = rule.pull(pull).flatten(1).amax(1)
    scale = torch.where(strongest > rule.threshold, rule.threshold / strongest, 1)
    gap = ((1 - scale) ** 2 * error + cost - scale * row_sum(code * pull)).clamp_min(0)
    return error + cost, torch.full_like(gap, torch.nan) if rule.hard else gap, code + pull


def accelerate(dictionary: Dictionary, rule: Rule, x: Tensor) -> Iterator[Tensor]:
    """Iterates of FISTA (Beck and Teboulle 2009), each row restarting when it turns back."""
    drive, inhibit = dictionary.analyse(x), dictionary.inhibition(x.shape[1:], 100 * len(x))
    step = 1 / (1.1 * dictionary.gain or 1)
    shrink = rule._replace(threshold=rule.threshold * step).code
    code, ahead, age = torch.zeros_like(drive), torch.zeros_like(drive), x.new_zeros(len(x))
    while True:
        code, before = shrink(ahead.add(drive - inhibit(ahead), alpha=step)), code
        move = code - before
        age = torch.where(row_sum((ahead - code) * move) > 0, 0, age + 1)
        ahead = code.addcmul(move, rows_of(age / (age + 3), move))
        yield code


def solve(dictionary: Dictionary, rule: Rule, x: Tensor) -> Tensor:
    """The codes of least energy."""
    fast = tuned.fits(dictionary)
    code, settled = tuned.lasso(dictionary, rule, x, SWEEPS) if fast else _iterate(dictionary, rule, x)
    if not settled or not code.sum().isfinite():
        raise AdvgeomError(
            f"The LCA's equilibrium was not reached in {x.dtype}: the threshold ({rule.threshold:g}) is tiny "
            "beside the inputs, or atoms nearly coincide. Raise the threshold, use float64, or set steps."
        )
    return code


def _iterate(dictionary: Dictionary, rule: Rule, x: Tensor) -> tuple[Tensor, bool]:
    """Each row stops when its gap is a small share of its energy, or is down to rounding error."""
    eps, result = torch.finfo(x.dtype).eps, dictionary.analyse(x)
    done, noise = x.new_zeros(len(x), dtype=torch.bool), 8 * eps * row_sum(x.square())
    for code in islice(accelerate(dictionary, rule, x), CHECK_EVERY, MAX_STEPS, CHECK_EVERY):
        energy, gap, _ = certify(dictionary, rule, x, code)
        result = torch.where(rows_of(done, code), result, code)
        done |= ~(gap > eps ** (2 / 3) * energy + noise)
        if done.all():
            return result, True
    return result, False


def _conjugate_gradients(dictionary: Dictionary, code: Tensor, sides: Tensor, shape: torch.Size) -> Tensor:
    eps, support = torch.finfo(code.dtype).eps, code != 0
    inhibit = dictionary.inhibition(shape, 100 * len(code))
    solution, residual = torch.zeros_like(sides), sides * support
    direction, size = residual, row_sum(residual.square())
    enough = size * (10 * eps) ** 2
    for t in range(MAX_STEPS):
        going = size > enough
        if t % CHECK_EVERY == 0 and not going.any():
            break
        image = inhibit(direction) * support + eps * dictionary.gain * direction
        length = rows_of(torch.where(going, size / row_sum(direction * image), 0), code)
        solution, residual = solution + length * direction, residual - length * image
        size, before = row_sum(residual.square()), size
        direction = residual + rows_of(torch.where(going, size / before, 0), code) * direction
    return solution


class Equilibrium(torch.autograd.Function):
    """On the support S, G_SS a = (W x)_S - threshold sign(a). The gradient is that equation's."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, snapshots: Snapshots, rule: Rule) -> Tensor:
        return solve(snapshots(weight), rule, x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, ctx.snapshots, _ = inputs
        ctx.save_for_backward(x, weight, output)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, code = ctx.saved_tensors
        dictionary, shape = ctx.snapshots.plain(weight), x.shape[1:]
        solved = _OnSupport.apply(slopes, weight, code.detach(), ctx.snapshots, shape)
        by_input, by_weight = dictionary.synthesise(solved, shape), None
        if ctx.needs_input_grad[1]:
            residual = x - dictionary.synthesise(code, shape)
            by_weight = dictionary.correlate(solved, residual) - dictionary.correlate(code, by_input)
        return by_input, by_weight, None, None

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        return _each(Equilibrium, info.batch_size, axes, inputs)


class _OnSupport(torch.autograd.Function):
    """(G_SS)^-1 sides on each code's support, with a gradient of its own for higher derivatives."""

    @staticmethod
    def forward(
        sides: Tensor, weight: Tensor, code: Tensor, snapshots: Snapshots, shape: torch.Size
    ) -> Tensor:
        dictionary = snapshots(weight)
        if tuned.fits(dictionary):
            return tuned.solve_on_support(dictionary, code, sides)
        return _conjugate_gradients(dictionary, code, sides, shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, weight, code, ctx.snapshots, ctx.shape = inputs
        ctx.save_for_backward(weight, code, output)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        weight, code, first = ctx.saved_tensors
        dictionary, second = (
            ctx.snapshots.plain(weight),
            _OnSupport.apply(slopes, weight, code, ctx.snapshots, ctx.shape),
        )
        pairs = (first, second), (second, first)
        halves = [dictionary.correlate(a, dictionary.synthesise(b, ctx.shape)) for a, b in pairs]
        return second, -halves[0] - halves[1], None, None, None

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        return _each(_OnSupport, info.batch_size, axes, inputs)


def _each(function: Any, n: int, axes: tuple[Any, ...], inputs: tuple[Any, ...]) -> tuple[Tensor, int]:
    """`torch.func.vmap` as a loop."""
    pairs = list(zip(inputs, axes, strict=True))
    calls = (
        [value.select(axis, i) if isinstance(axis, int) else value for value, axis in pairs] for i in range(n)
    )
    return torch.stack([function.apply(*arguments) for arguments in calls]), 0
