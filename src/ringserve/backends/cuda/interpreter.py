"""A stand-in for the GPU under TRITON_INTERPRET=1, for testing where there is no GPU."""

import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ringserve.backends.cuda.gpu import Call, Capture, DeviceProperties, MemorySnapshot
from ringserve.backends.cuda.nvrtc import CudaLaunch

PROPERTIES = DeviceProperties(
    name="Triton's interpreter", capability=90, multiprocessors=2, shared_memory=227 << 10
)


class Interpreter:
    """Implements `Device` on the CPU, as the slowest GPU imaginable.

    Nothing runs until the host waits for it. So a host that reuses a buffer too early, or reads
    a result without waiting, gets wrong results here every time and not once in a while.
    """

    torch_device = torch.device("cpu")
    flash_name = "torch's CPU flash attention"

    def __init__(self, gpu: DeviceProperties = PROPERTIES, total_memory: int = 1 << 30) -> None:
        self.gpu = gpu
        self._total_memory = total_memory
        self._tensors: list[weakref.ref[Tensor]] = []
        self._waiting: deque[Call] = deque()
        self._done = 0

    def activate(self) -> None:
        """Every thread has the CPU."""

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.zeros(shape, dtype=dtype, device=self.torch_device)
        self._tensors = [*(kept for kept in self._tensors if kept() is not None)]
        self._tensors.append(weakref.ref(tensor))
        return tensor

    def host_words(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32)

    def enqueue(self, calls: Iterable[Call]) -> None:
        self._waiting.extend(calls)

    def record_event(self) -> Call:
        return partial(self._run_until, self._done + len(self._waiting))

    def graph_pool(self) -> Capture:
        return lambda calls: partial(_run_all, tuple(calls))

    def memory(self) -> MemorySnapshot:
        self.record_event()()
        tensors = (kept() for kept in self._tensors)
        taken = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        total = self._total_memory
        return MemorySnapshot(total=total, free=total - taken, taken=taken, transient=0)

    def launch_cuda(self, launch: CudaLaunch) -> None:
        raise RuntimeError("Triton's interpreter cannot run CUDA C++")

    def flash_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, left: int, right: int
    ) -> tuple[Tensor, Tensor]:
        """torch's flash attention for the CPU has no sliding window, but takes a mask."""
        ahead = torch.arange(len(keys)) - torch.arange(len(keys) - len(queries), len(keys))[:, None]
        hidden = (left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right)
        mask = torch.where(hidden, -torch.inf, 0).to(queries.dtype)
        out, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *(x.transpose(0, 1)[None] for x in (queries, keys, values)), attn_mask=mask, scale=scale
        )
        return out[0].transpose(0, 1).contiguous(), log_sums[0].contiguous()

    def _run_until(self, count: int) -> None:
        with np.errstate(all="ignore"):  # kernels compute on padding, and with infinities
            while self._done < count:
                self._done += 1
                self._waiting.popleft()()


def _run_all(calls: Sequence[Call]) -> None:
    for call in calls:
        call()
