"""The links between ranks, for every backend: NCCL between GPUs, Gloo between CPUs."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from ringserve.backends.torch.symmetric_memory import SymmetricAllReduce

_MEETING_TIMEOUT = timedelta(minutes=5)
# The server tells a long step from a hang by the ranks' progress, which no timeout can.
_NO_TIMEOUT = timedelta(days=7)


def file_store(path: str) -> Store:
    store = FileStore(path)
    store.set_timeout(_MEETING_TIMEOUT)
    return store


def tcp_store(host: str, port: int, listener: int | None) -> Store:
    """One rank serves it from a bound socket: left to itself, it would bind every interface."""
    return TCPStore(
        host,
        port,
        is_master=listener is not None,
        timeout=_MEETING_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener,
    )


class Collectives:
    """Each method with a source and a target is a `Link`. Ranks count stage by stage."""

    def __init__(
        self, store: Store, device: str, rank: int, stages: int, vocabulary: Sequence[range]
    ) -> None:
        """`vocabulary` has the run of token ids of each rank of a stage."""
        self._rank, self._size, self._vocabulary = rank, len(vocabulary), vocabulary
        self._device, self._on_gpu = device, device != "cpu"
        self._first = rank - rank % self._size  # of its stage; in the last stage, it samples
        self._symmetric: SymmetricAllReduce | None = None
        self._events: deque[Any] = deque()
        self._passed = 0
        world = range(stages * self._size)
        dist.init_process_group(
            "nccl" if self._on_gpu else "gloo",
            store=store,
            rank=rank,
            world_size=len(world),
            timeout=_MEETING_TIMEOUT,
        )
        size = self._size
        with contextlib.nullcontext() if self._on_gpu else _patient_threads():
            self._stage = _own_group([world[first:][:size] for first in world[::size]])
            self._pipeline = _own_group([world[first::size] for first in range(size)])

    def try_symmetric_memory(self, wanted: bool) -> bool:
        """Every rank calls this once. Returns whether small all-reduces will go through it."""
        if self._on_gpu and self._size > 1:
            self._symmetric = SymmetricAllReduce.connect(self._stage, self._device, wanted)
        return self._symmetric is not None

    def all_reduce(self, source: Any, target: Any) -> None:
        x = torch.as_tensor(target)
        if not self._on_gpu:
            packed = x.contiguous()
            self._sum_in_pairs(packed)
            x.copy_(packed)
        elif self._symmetric is not None and self._symmetric.takes(x):
            self._symmetric(x)
        else:
            dist.all_reduce(x, group=self._stage)
        self._mark()

    def broadcast(self, source: Any, target: Any) -> None:
        """From the first rank of the stage to its others."""
        if self._size > 1:
            x = torch.as_tensor(target)
            packed = x.to(self._device, copy=True, memory_format=torch.contiguous_format)
            dist.broadcast(packed, self._first, self._stage)
            x.copy_(packed)
            packed.zero_()

    def send(self, source: Any, target: Any) -> None:
        dist.send(torch.as_tensor(source).contiguous(), self._rank + self._size, self._pipeline)

    def receive(self, source: Any, target: Any) -> None:
        x = torch.as_tensor(target)
        packed = x.contiguous()
        dist.recv(packed, self._rank - self._size, self._pipeline)
        x.copy_(packed)
        self._mark()

    def give_logits(self, source: Any, target: Any) -> None:
        if len(source):
            self._gather_logits(torch.as_tensor(source), None)

    def gather_logits(self, source: Any, target: Any) -> None:
        if len(source):
            self._gather_logits(torch.as_tensor(source), torch.as_tensor(target))

    def device_progress(self) -> int:
        """How many marked links the GPU has passed. One other thread may call this."""
        torch.cuda.set_device(self._device)  # or that thread would open a context on GPU 0
        while self._events and self._events[0].query():
            self._events.popleft()
            self._passed += 1
        return self._passed

    def wipe(self) -> None:
        if self._symmetric is not None:
            self._symmetric.wipe()

    def _gather_logits(self, source: Tensor, whole: Tensor | None) -> None:
        """One collective, for which each rank's logits are padded to the same width."""
        widths = [len(run) for run in self._vocabulary]
        own = widths[self._rank - self._first]
        # The last is this rank's own part, and the others receive every rank's.
        parts = source.new_zeros(1 if whole is None else self._size + 1, len(source), max(widths))
        parts[-1, :, :own] = source[:, :own]
        dist.gather(parts[-1], list(parts[:-1]) or None, self._first, self._stage)
        if whole is not None:
            torch.cat([parts[i, :, :width] for i, width in enumerate(widths)], dim=1, out=whole)
        parts.zero_()

    def _sum_in_pairs(self, x: Tensor) -> None:
        """Recursive doubling, which gives every rank the same bits in any batch.

        Gloo's own all-reduce adds in an order that depends on a row's place in the batch, and
        takes twice as long over one row.
        """
        place, group = self._rank - self._first, self._stage
        core = 1 << (self._size.bit_length() - 1)
        if place >= core:  # ranks beyond a power of two go through a partner within it
            dist.send(x, self._rank - core, group)
            dist.recv(x, self._rank - core, group)
            return
        theirs, has_partner = torch.empty_like(x), place + core < self._size
        if has_partner:
            dist.recv(theirs, self._rank + core, group)
            x += theirs
        for bit in range(core.bit_length() - 1):
            peer = self._first + (place ^ (1 << bit))
            for transfer in (dist.irecv(theirs, peer, group), dist.isend(x, peer, group)):
                assert transfer is not None
                transfer.wait()
            x += theirs
        if has_partner:
            dist.send(x, self._rank + core, group)

    def _mark(self) -> None:
        if self._on_gpu and not torch.cuda.is_current_stream_capturing():
            self._events.append(torch.cuda.current_stream().record_event())


@contextlib.contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads that start meanwhile will not preempt another when they wake.

    With every core computing, Gloo's socket thread otherwise displaces the thread that is posting
    a transfer, which doubles the time of an exchange.
    """
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, policy, priority)


def _own_group(groups: list[range]) -> Any:
    if len(groups[0]) == 1:
        return None
    ranks = [list(group) for group in groups]
    own, _ = dist.new_subgroups_by_enumeration(ranks, _NO_TIMEOUT)  # type: ignore[no-untyped-call]
    return own
