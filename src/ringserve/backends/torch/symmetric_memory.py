"""An all-reduce through torch's symmetric memory, which has less latency than NCCL's.

The GPUs of one host map each other's buffers, and one kernel sums them over NVLink. Both kernels
used here sum each number on one rank and share the result, so all ranks get the same bits.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

MAX_BYTES = 4 << 20  # 256 tokens of Llama-70B; larger messages are bound by bandwidth


class SymmetricAllReduce:
    def __init__(self, group: Any, buffer: Tensor, kernel: Callable[..., object]) -> None:
        self._group, self._buffer, self._kernel = group, buffer, kernel

    @classmethod
    def connect(cls, group: Any, device: str, wanted: bool) -> "SymmetricAllReduce | None":
        """Every rank of the group calls this. Either all get one, or none does."""

        def all_agree(ok: bool) -> bool:
            votes = torch.tensor([int(ok)], device=device)
            dist.all_reduce(votes, dist.ReduceOp.MIN, group)
            return bool(votes.item())

        made: dict[str, Any] = {}

        def allocate() -> None:
            made["memory"] = memory = _symmetric_memory()
            made["buffer"] = memory.empty(MAX_BYTES // 2, dtype=torch.bfloat16, device=device)

        def rendezvous() -> None:
            multicast = made["memory"].rendezvous(made["buffer"], group.group_name).multicast_ptr
            made["all_reduce"] = cls(group, made["buffer"], _kernel(group.size(), bool(multicast)))

        if not all_agree(wanted):
            return None
        # A rank that went on alone to the next stage would wait for the others for ever.
        for stage in (allocate, rendezvous, lambda: made["all_reduce"].check()):
            if not all_agree(_succeeds(stage)):
                return None
        all_reduce: SymmetricAllReduce = made["all_reduce"]
        return all_reduce

    def takes(self, x: Tensor) -> bool:
        fits = 0 < x.nbytes <= MAX_BYTES and x.nbytes % 16 == 0
        return fits and x.dtype == self._buffer.dtype and x.is_contiguous()

    def __call__(self, x: Tensor) -> None:
        staged = self._buffer[: x.numel()].copy_(x.view(-1))
        self._kernel(staged, "sum", self._group.group_name)
        x.view(-1).copy_(staged)

    def check(self) -> None:
        """Sum small whole numbers, which bfloat16 adds exactly, in a small and a full message."""
        rank, size, right = self._group.rank(), self._group.size(), True
        for count in (8, 4096, len(self._buffer)):
            numbers = torch.arange(count, device=self._buffer.device)
            x = ((numbers + rank) % 7).to(self._buffer.dtype)
            self(x)
            right &= bool((x == sum((numbers + other) % 7 for other in range(size))).all())
        if not right:  # only now, since the other ranks make every call too
            raise RuntimeError("its sums are wrong")

    def wipe(self) -> None:
        self._buffer.zero_()


def _symmetric_memory() -> Any:
    from torch.distributed import _symmetric_memory

    return _symmetric_memory


def _kernel(size: int, multicast: bool) -> Any:
    """With more than two GPUs, it pays to have the NVLink switch add the numbers."""
    kernels = torch.ops.symm_mem
    return kernels.multimem_all_reduce_ if multicast and size > 2 else kernels.two_shot_all_reduce_


def _succeeds(stage: Callable[[], None]) -> bool:
    try:
        stage()
    except Exception as error:  # the API is private to torch, and may fail in any way
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        logging.getLogger("ringserve").warning(
            "The symmetric-memory all-reduce failed its self-check (%s), so NCCL serves.", cause
        )
        return False
    return True
