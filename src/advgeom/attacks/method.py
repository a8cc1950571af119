"""What an attack method is, and the loop that drives one."""

import math
from dataclasses import dataclass, fields, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError
from advgeom.core.synchronisation import free_to_read

# On a GPU the loop reads which rows have finished after a quarter more steps, but within these limits.
# Finished rows then waste at most a quarter of the passes so far.
FEWEST_UNREAD_STEPS, MOST_UNREAD_STEPS = 4, 64


class State(SimpleNamespace):
    """A method's tensors, under any names, each with one entry per row. The loop drops finished rows."""

    def __getitem__(self, index: Tensor) -> "State":
        index = index.nonzero()[:, 0] if index.dtype == torch.bool else index
        return State(**{name: value.index_select(0, index) for name, value in vars(self).items()})


@dataclass(frozen=True)
class Method:
    """The base of every attack. Define `start` and `step`, or override `run` to chain other methods.

    A method only proposes perturbations to `Task.evaluate`, which keeps the best. Whether that is a
    success is decided afterwards, by the user's own model. A field `norm` sets the norm of the reported
    distance, and a field `budget` the largest distance that counts.
    """

    def start(self, task: Task) -> State:
        """Return the state from which the first step begins."""
        raise NotImplementedError

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        """Update `state`, and return which rows are finished. The last step that may run returns True."""
        raise NotImplementedError

    def run(self, task: Task) -> None:
        """Attack the task's rows."""
        iterate(self, task)

    @property
    def measure(self) -> float:
        """The norm of the reported distance."""
        return getattr(self, "norm", 2)

    @property
    def limit(self) -> float:
        """The largest distance that counts."""
        return getattr(self, "budget", math.inf)

    @property
    def strongest(self) -> bool:
        """Whether the best example is the one of highest loss, and not the nearest."""
        return False

    @property
    def uses_gradients(self) -> bool:
        """Whether the method takes gradients, so that it is worth looking for steps that cut them."""
        return True

    @property
    def in_norm(self) -> bool:
        """Whether any perturbation will do. If not, nothing but the method itself proposes candidates."""
        return True

    @property
    def query_cap(self) -> int | None:
        """The most passes through the model that one input may cost, with everything counted, or None."""
        return None

    def finish(self, result: Adversarial) -> Adversarial:
        """Return the result that the user gets, with anything that only this method can add."""
        return result

    def describe(self) -> dict[str, Any]:
        """Return the method's name and options, as a result's `settings` record them."""
        options = {}
        for field in fields(self):
            value = getattr(self, field.name)
            name = "of" if field.name == "method" else field.name
            options[name] = value.describe() if isinstance(value, Method) else value
        return {"method": type(self).__name__, **options}


def iterate(method: Method, task: Task, state: State | None = None) -> State:
    """Step until every row has finished, dropping rows as they do, and return each row's last state.

    Parameters
    ----------
    method
        Supplies `step`.
    task
        The rows.
    state
        Where to begin, in place of `method.start(task)`.
    """
    if not len(task):
        return State() if state is None else state
    state = method.start(task) if state is None else state
    active = torch.arange(len(task), device=task.rows.device)
    places, finished = [], []
    index = 0
    while True:
        if free_to_read(active.device):
            steps = 1
            done = method.step(task, state, index)
        else:
            steps = min(max(FEWEST_UNREAD_STEPS, index // 4), MOST_UNREAD_STEPS)
            done, state = _step_without_reading(method, task, state, range(index, index + steps))
        index += steps
        if done is True or (done is not False and done.all()):
            break
        if done is not False and done.any():
            gone, kept = done.nonzero()[:, 0], (~done).nonzero()[:, 0]
            places.append(active[gone])
            finished.append(state[gone])
            task, state, active = task[kept], state[kept], active[kept]
    if not finished:
        return state
    merged = {name: torch.cat([getattr(part, name) for part in (*finished, state)]) for name in vars(state)}
    return State(**merged)[torch.cat([*places, active]).argsort()]


def _step_without_reading(
    method: Method, task: Task, state: State, steps: range
) -> tuple[Tensor | bool, State]:
    """Take several steps with no host synchronisation. A row that finishes keeps its state from then."""
    live = torch.ones_like(task.rows, dtype=torch.bool)
    task = replace(task, live=live)
    last: dict[str, Tensor] = {}
    for index in steps:
        done = method.step(task, state, index)
        for name, value in vars(state).items():
            last[name] = value.where(live.view(-1, *[1] * (value.ndim - 1)), last.get(name, value))
        if done is True:
            return True, State(**last)
        if done is not False:
            live &= ~done
    return ~live, State(**last)


def require_norm(norm: Any, *allowed: float) -> None:
    """Refuse a norm that a method does not support."""
    if norm not in allowed:
        names = ", ".join("math.inf" if value == math.inf else str(value) for value in allowed)
        raise AdvgeomError(f"norm is {norm!r}, but this method takes one of: {names}.")
