"""Progress bars on standard error. They show only in a terminal and vanish when the work ends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

console = Console(stderr=True, highlight=False, markup=False)
_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show one bar, below any that are open, and yield the function that advances it."""
    if not console.is_terminal:
        yield lambda amount: None
        return
    with ExitStack() as stack:
        if (display := _display.get()) is None:
            label = TextColumn("{task.description}", markup=False)
            columns = label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
            display = Progress(*columns, console=console, transient=True, redirect_stdout=False)
            stack.enter_context(display)
            stack.callback(_display.reset, _display.set(display))
        task = display.add_task(description, total=total)
        stack.callback(display.remove_task, task)
        yield lambda amount: display.advance(task, amount)
