"""A fixed number of Euler steps as one node of the autograd graph."""

from typing import Any

import torch
from torch import Tensor

from advgeom.sparse import dynamics, tuned
from advgeom.sparse.dictionaries import Dictionary
from advgeom.sparse.dynamics import Schedule

REPLAY_VALUES = 1 << 26  # the most potentials that a replay for the weights' gradient holds at once


class Steps(torch.autograd.Function):
    """The input's gradient comes from one bit per neuron and step.

    The weights' gradient and higher derivatives need the codes themselves, so for those the
    definition is run again under autograd, a few rows at a time.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dictionary: Dictionary, schedule: Schedule) -> Tensor:
        run = tuned.run(dictionary, schedule, x, x.requires_grad)
        dynamics.require_settling(dictionary, schedule, run.code, run.energies)
        ctx.dictionary, ctx.schedule, ctx.pull_back = dictionary, schedule, run.pull_back
        ctx.save_for_backward(x, weight if weight.requires_grad else None, *run.kept)
        return run.code

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *kept = ctx.saved_tensors
        # `needs_input_grad` is also true where `autograd.grad` asks for the input's gradient alone.
        learning = weight is not None and torch._C._will_engine_execute_node(weight.grad_fn)
        if not learning and not torch.is_grad_enabled():
            return ctx.pull_back(ctx.dictionary, ctx.schedule, slopes, x.shape[1:], *kept), None, None, None
        atoms = ctx.dictionary.weight if weight is None else weight
        schedule, deeper = ctx.schedule._replace(watched=False), torch.is_grad_enabled()
        rows = max(1, REPLAY_VALUES // (schedule.steps * slopes.shape[1:].numel()))
        by_input, by_weight = [], None
        for part, slope in zip(x.split(rows), slopes.split(rows), strict=True):
            part = part if deeper and x.requires_grad else part.detach().requires_grad_()
            with torch.enable_grad():
                code = dynamics.run(ctx.dictionary.using(atoms), schedule, part, False).code
            found = torch.autograd.grad(code, [part, atoms][: 1 + learning], slope, create_graph=deeper)
            by_input.append(found[0])
            if learning:
                by_weight = found[1] if by_weight is None else by_weight + found[1]
        return torch.cat(by_input), by_weight, None, None
