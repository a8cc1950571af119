"""What an attack method is, and the loop that drives one."""

import math
from dataclasses import dataclass, fields, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError
from advgeom.core.synchronisation import at_hand, next_look


class State(SimpleNamespace):
    """A method's tensors, each with one entry per row."""

    def __getitem__(self, index: Tensor) -> "State":
        index = index.nonzero()[:, 0] if index.dtype == torch.bool else index
        return State(**{name: value.index_select(0, index) for name, value in vars(self).items()})


@dataclass(frozen=True)
class Method:
    """Define `start` and `step`, or override `run` to chain other methods.

    A method only proposes changes to `Task.evaluate`, which decides on success and keeps the best.
    """

    def start(self, task: Task) -> State:
        raise NotImplementedError

    def step(self, task: Task, state: State, index: int) -> Tensor | bool:
        """Update `state`, and return which rows are finished. The last step that may run returns True."""
        raise NotImplementedError

    def run(self, task: Task) -> None:
        iterate(self, task)

    @property
    def measure(self) -> float:
        """The norm of the reported distance."""
        return getattr(self, "norm", 2)

    @property
    def limit(self) -> float:
        """The largest perturbation that counts."""
        return getattr(self, "budget", math.inf)

    @property
    def strongest(self) -> bool:
        """Whether the best example is the one of highest loss, and not the nearest."""
        return False

    def describe(self) -> dict[str, Any]:
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        plain = {
            name: value.describe() if isinstance(value, Method) else value for name, value in options.items()
        }
        return {
            **plain,
            "method": type(self).__name__,
            **({"of": plain["method"]} if "method" in plain else {}),
        }


def iterate(method: Method, task: Task, state: State | None = None) -> State:
    """Step until every row has finished, dropping rows as they do. Returns each row's last state."""
    if not len(task):
        return State()
    state = method.start(task) if state is None else state
    active = torch.arange(len(task), device=task.rows.device)
    places, finished, index = [], [], 0
    while True:
        if at_hand(active.device):
            done, index = method.step(task, state, index), index + 1
        else:
            done, state = _unseen(method, task, state, range(index, index := next_look(index)))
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


def _unseen(method: Method, task: Task, state: State, steps: range) -> tuple[Tensor | bool, State]:
    """Several steps without a look at any tensor. A row that finishes keeps the state that it had then."""
    live = torch.ones_like(task.rows, dtype=torch.bool)
    task, last = replace(task, live=live), dict[str, Tensor]()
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
    if norm not in allowed:
        names = ", ".join("math.inf" if value == math.inf else str(value) for value in allowed)
        raise AdvgeomError(f"norm is {norm!r}, but this method takes one of: {names}.")
