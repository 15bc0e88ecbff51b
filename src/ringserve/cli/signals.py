"""Signal handling for commands that have something to clean up."""

import signal
import sys


def exit_on_termination() -> None:
    """Make SIGTERM and SIGHUP raise SystemExit, so that `with` blocks and `finally` clauses run."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # `nohup` ignores SIGHUP, which must hold
            signal.signal(number, lambda number, _: sys.exit(128 + number))
