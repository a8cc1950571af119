"""What every case shares: the list of cases, a row of the table, and the clock."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from passes import Passes


class Case(NamedTuple):
    topic: str
    run: Callable
    long: bool


class Row(NamedTuple):
    size: str
    ours: float  # seconds
    against: str = ""
    theirs: float | None = None
    note: str = ""


CASES = {}


def case(name, quick=None, long=None, *before):
    """List a generator of rows as NAME/INPUT for each input. The dicts give its further arguments."""

    def register(function):
        for inputs, is_long in ((quick, False), (long, True)):
            for key, arguments in (inputs or {}).items():
                run = partial(function, *before, key, *arguments)
                CASES[f"{name}/{key}"] = Case(function.__module__.removeprefix("time_"), run, is_long)
        return function

    return register


def timed(function, patience=0.5):
    """The least time of up to five calls, which stop after `patience` seconds; and the last result."""
    time.sleep(0.05)  # lets the last library's threads stop spinning
    times = []
    while len(times) < 5 and sum(times) < patience:
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def fastest(peers, patience=0.5):
    """The name, time and result of the fastest function in a dict."""
    runs = [(name, *timed(peer, patience)) for name, peer in peers.items()]
    return min(runs, key=lambda run: run[1])


def beside_passes(size, function):
    """The row of a job that has no peer. A first call loads the kernels."""
    function()
    passes = Passes()

    def counted():
        with passes.counting():
            function()

    seconds = timed(counted)[0]
    return Row(size, seconds, str(passes), passes.replay())
