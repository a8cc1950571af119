"""Sharing work among the processes that `torchrun` started."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import console
from advgeom.runtime.runner import Runner
from advgeom.runtime.team import join_team, world_size

Value = TypeVar("Value")


@contextmanager
def workers() -> Iterator[bool]:
    """Share the work inside the block among the processes of a `torchrun` job.

    Every process must make the same calls, and each gets the whole results. The workers are those of your
    own process group if you have made one, and otherwise those that `torchrun` started. A process on its
    own just works alone.

    Yields
    ------
    bool
        Whether this process leads. Only the leader writes files, and shows progress and warnings.

    Raises
    ------
    AdvgeomError
        If there are several processes but torch was built without `torch.distributed` or gloo.

    Examples
    --------
    >>> import advgeom as ag
    >>> with ag.workers() as leads:
    ...     print(leads)
    True
    """
    outer = Runner.current()
    if outer.team or world_size() == 1:
        yield outer.leads
        return
    with ExitStack() as stack:
        runner = Runner(outer.store, stack.enter_context(join_team()))
        stack.enter_context(runner.as_current())
        if not runner.leads:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.callback(setattr, console, "quiet", console.quiet)
            console.quiet = True
        yield runner.leads


def by_leader(action: Callable[[], Any]) -> None:
    """Run `action` in the leading process only. The others wait for it, and raise its AdvgeomError too."""

    def act() -> None:
        action()

    from_leader(act)


def from_leader(compute: Callable[[], Value]) -> Value:
    """Do as `by_leader`, and give every process the value, which must be one that a chunk could hold."""
    team = Runner.current().team
    if team is None:
        return compute()
    value = refusal = None
    if team.rank == 0:
        try:
            value = compute()
        except AdvgeomError as error:
            refusal = str(error)
    shared, refusal = team.exchange((value, refusal))[0]
    if refusal:
        raise AdvgeomError(refusal)
    return shared
