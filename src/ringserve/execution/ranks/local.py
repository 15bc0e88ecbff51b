"""Ranks on the server's own host: `--distributed-executor-backend mp`."""

import ctypes
import os
import socket
import time

from ringserve.backends import resolve_backend
from ringserve.execution.ranks.process import EXIT_SECONDS, Placement, RankProcess

# Gloo and NCCL listen for their peers, by default on the address that the host's name has.
_LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
_MFD_CLOEXEC = 1


class LocalSpawner:
    def __init__(self, backend: str, count: int) -> None:
        self.backend = resolve_backend(backend)
        self.placements: list[Placement] = []
        self.store_address: tuple[str, int] | None = None
        self._processes: list[RankProcess] = []
        # A file without a name needs no writable disk, and is not left behind by a SIGKILL.
        # conda's builds of Python lack os.memfd_create.
        with open(ctypes.CDLL(None).memfd_create(b"ringserve-ranks", _MFD_CLOEXEC), "rb") as store:
            for rank in range(count):
                ours, theirs = socket.socketpair()
                with theirs:
                    self._processes.append(
                        RankProcess(
                            rank, theirs.fileno(), store.fileno(), os.environ | _LOOPBACK_ONLY
                        )
                    )
                self.placements.append(Placement(connection=ours, host=None, device_index=rank))

    def exit_reason(self, rank: int) -> str:
        return self._processes[rank].exit_reason()

    def stop(self) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        for process in self._processes:
            process.stop(deadline - time.monotonic())
