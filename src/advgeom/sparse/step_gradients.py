"""A fixed number of Euler steps as one node of the autograd graph."""

from typing import Any

import torch
from torch import Tensor

from advgeom.core.private_api import backward_pass_reaches
from advgeom.sparse import cpu_dispatch, dynamics
from advgeom.sparse.dictionaries import Dictionary
from advgeom.sparse.dynamics import Schedule

RECOMPUTED_VALUES = 1 << 26  # the most potentials that autograd holds at once; more would save little time


class Steps(torch.autograd.Function):
    """The code after the steps of a `Schedule`, without storing the steps.

    The input's gradient needs only one bit per neuron and step, which says whether it was active.

    Let a_t be the code before step t, r_t = x - a_t W its residual, and g_t the gradient for the potentials
    after that step. The step adds step W r_t to them, so the weights' gradient is

        step * sum over t of (g_t^T r_t - a_t^T (g_t W)).

    The CPU kernels compute that on the active neurons. Elsewhere, and for higher derivatives, the steps run
    again under autograd.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dictionary: Dictionary, schedule: Schedule) -> Tensor:
        run = cpu_dispatch.run(
            dictionary, schedule, x, x.requires_grad or weight.requires_grad, weight.requires_grad
        )
        dynamics.require_settling(dictionary, schedule, run.code, run.energies)
        ctx.dictionary = dictionary
        ctx.schedule = schedule
        ctx.input_gradient = run.input_gradient
        ctx.both_gradients = run.both_gradients
        ctx.save_for_backward(x, weight if weight.requires_grad else None, *run.saved)
        return run.code

    @staticmethod
    def backward(ctx: Any, code_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *saved = ctx.saved_tensors
        # `needs_input_grad` is also true where `autograd.grad` asks for the input's gradient alone.
        learning = weight is not None and backward_pass_reaches(weight)
        if learning and ctx.both_gradients is not None and not torch.is_grad_enabled():
            return *ctx.both_gradients(ctx.dictionary, ctx.schedule, code_gradient, x, *saved), None, None
        if learning or torch.is_grad_enabled():
            dictionary = ctx.dictionary.using(ctx.dictionary.weight if weight is None else weight)
            return *_by_autograd(dictionary, ctx.schedule, x, code_gradient, learning), None, None
        by_input = ctx.input_gradient(ctx.dictionary, ctx.schedule, code_gradient, x.shape[1:], *saved)
        return by_input, None, None, None


def _by_autograd(
    dictionary: Dictionary, schedule: Schedule, x: Tensor, code_gradient: Tensor, learning: bool
) -> tuple[Tensor, Tensor | None]:
    """Run the steps again, a few rows at a time, for the input's gradient and if `learning` the weights'."""
    schedule = schedule._replace(monitored=False)
    higher_order = torch.is_grad_enabled()
    weight = dictionary.weight
    rows = max(1, RECOMPUTED_VALUES // (schedule.steps * code_gradient.shape[1:].numel()))
    by_input = []
    by_weight = None
    for part, gradient in zip(x.split(rows), code_gradient.split(rows), strict=True):
        part = part if higher_order and x.requires_grad else part.detach().requires_grad_()
        with torch.enable_grad():  # with a new dictionary, since the last part's graph has been freed
            code = dynamics.run(dictionary.using(weight), schedule, part, for_backward=False).code
        wanted = [part, weight] if learning else [part]
        found = torch.autograd.grad(code, wanted, gradient, create_graph=higher_order)
        by_input.append(found[0])
        if learning:
            by_weight = found[1] if by_weight is None else by_weight + found[1]
    return torch.cat(by_input), by_weight
