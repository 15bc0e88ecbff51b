"""A stopwatch on the kernels of a server's core process.

On SIGUSR2 it prints three medians in milliseconds: from one step's end to the next, the engine
thread's processor time between steps, and the latest step run again and again by the kernels
alone. That overwrites a cached token, so the server's answers are worth nothing.
"""

import signal
import statistics
import sys
import time
from itertools import pairwise
from typing import Any

from ringserve.backends.cpu import _native

REPLAYS = 12

pauses: list[float] = []
ends: list[float] = []
returned = 0.0
latest: tuple[Any, ...] = ()
run, Pending = _native.Executor.run, _native.Pending


def timed(kernels: Any, *arguments: Any) -> None:
    global returned
    pauses.append(time.thread_time() - returned)
    kernels(*arguments)
    returned = time.thread_time()
    ends.append(time.perf_counter())


def timed_run(*arguments: Any) -> None:
    global latest
    latest = arguments[:-1]
    timed(run, *arguments)


class TimedPending:
    def __init__(self, *arguments: Any) -> None:
        global latest
        latest, self._pending = arguments[:-1], Pending(*arguments)

    def finish(self) -> None:
        timed(self._pending.finish)


def report(*_: object) -> None:
    seconds = []
    for _ in range(REPLAYS):
        start = time.perf_counter()
        run(*latest, print)  # the step has no links, so nothing is called
        seconds.append(time.perf_counter() - start)
    periods = [later - earlier for earlier, later in pairwise(ends)]
    medians = [1e3 * statistics.median(each) for each in (periods, pauses, seconds)]
    print(f"timed {' '.join(map(str, medians))}", file=sys.stderr, flush=True)
    pauses.clear()
    ends.clear()


def install() -> None:
    _native.Executor.run, _native.Pending = timed_run, TimedPending
    signal.signal(signal.SIGUSR2, report)
