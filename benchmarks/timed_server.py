"""The `ringserve` command, with a stopwatch on its kernels.

On SIGUSR2 it prints the engine thread's processor time between steps, then runs its latest step
again and again with no Python to speak of, and prints that time too. This overwrites a cached
token, so the server's answers are worth nothing.
"""

import signal
import statistics
import sys
import time
from typing import Any

from ringserve.backends.cpu import _native
from ringserve.cli.main import main

REPLAYS = 12

pauses: list[float] = []
returned = 0.0
latest: tuple[Any, ...] = ()
run, Pending = _native.Executor.run, _native.Pending


def timed(kernels: Any, *arguments: Any) -> None:
    global returned
    pauses.append(time.thread_time() - returned)
    kernels(*arguments)
    returned = time.thread_time()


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
        run(*latest, None)
        seconds.append(time.perf_counter() - start)
    between, alone = 1e3 * statistics.median(pauses), 1e3 * statistics.median(seconds)
    print(f"between steps {between} kernels {alone}", file=sys.stderr, flush=True)
    pauses.clear()


if __name__ == "__main__":
    _native.Executor.run, _native.Pending = timed_run, TimedPending
    signal.signal(signal.SIGUSR2, report)
    sys.exit(main())
