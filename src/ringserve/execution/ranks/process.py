"""A rank's process, as whoever starts it sees it: the server, or a Ray actor."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

EXIT_SECONDS = 2.0  # that ranks have to zero their memory and exit, before they are killed


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where a rank runs."""

    connection: socket.socket
    host: str | None  # None: the server's own
    device_index: int


class Spawner(Protocol):
    backend: str  # never "auto"
    placements: list[Placement]
    store_address: tuple[str, int] | None  # None: the ranks meet through a file

    def exit_reason(self, rank: int) -> str:
        """What is known of a rank whose connection has ended, to follow its name."""

    def stop(self) -> None:
        """End the ranks that do not end by themselves."""


class RankProcess:
    def __init__(
        self, rank: int, connection: int, store: int | None, environment: Mapping[str, str]
    ) -> None:
        """`connection` and `store` are file descriptors, which the rank inherits."""
        inherited = [connection] if store is None else [connection, store]
        arguments = map(str, [rank, os.getpid(), *inherited])
        command = [sys.executable, "-P", "-m", "ringserve.execution.ranks", *arguments]
        # Only the backend's own threads compute; the links' sums are too small to share out.
        variables = {**environment, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        started: Future[subprocess.Popen[bytes]] = Future()
        self._ended = threading.Event()

        def keep() -> None:
            # The kernel kills the rank when the thread that started it ends, so this one stays.
            try:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=inherited, env=variables
                )
            except OSError as error:
                started.set_exception(error)
            else:
                started.set_result(process)
                process.wait()
                self._ended.set()

        threading.Thread(target=keep, name=f"ringserve-keeper-{rank}", daemon=True).start()
        self._process = started.result()

    def exit_reason(self) -> str:
        if not self._ended.wait(EXIT_SECONDS):
            return "closed its connection"
        status = self._process.returncode
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        return f"exited with status {status}" if status >= 0 else f"died of signal {-status}"

    def stop(self, timeout: float) -> None:
        if not self._ended.wait(timeout):
            self._process.kill()
            self._ended.wait(EXIT_SECONDS)
