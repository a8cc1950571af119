"""Running a method through the steps that mask a model's gradient, with no code from its author."""

from dataclasses import replace

from torch import Tensor

from advgeom.attacks.method import Method
from advgeom.attacks.task import Task

# Clean inputs that are searched for cuts; the points that the attack reaches are all searched.
PROBED_ROWS = 8


def search_adaptively(method: Method, task: Task) -> set[str]:
    """Run a method with the true gradient, with BPDA, or with both, and name the cuts that it met.

    A cut may act on only some inputs, so the points where the search ends are looked at too. Where the true
    gradient exists beside a cut, neither is sure to be the better guide, and both are used.
    """
    if not method.uses_gradients:
        method.run(task)
        return set()
    probed = task[task.rows.argsort()[:PROBED_ROWS]]
    cuts = _cuts_at(probed, probed.clean)
    bridged = replace(task, search=replace(task.search, bpda=True))
    if cuts:
        method.run(bridged)
        if probed.evaluate(0 * probed.clean, gradient=True).gradient.any():
            method.run(task.fork(1))
        return cuts
    method.run(task)
    if cuts := _cuts_at(task, task.best_so_far.final_points[task.rows]):
        method.run(bridged.fork(1))
    return cuts


def _cuts_at(task: Task, points: Tensor) -> set[str]:
    task.best_so_far.queries[task.rows] += 1
    return task.search.at(task.source).gradient_cuts(task.threat.unflatten(points))
