"""The GPU. Only this file and nvrtc.py need CUDA; the rest also runs in the interpreter."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from ringserve.backends.cuda.nvrtc import (
    CudaKernel,
    CudaLaunch,
    LoadedKernel,
    compile_cubin,
    load_nvrtc,
)
from ringserve.errors import StartupError

Call = Callable[[], object]  # queues work on the device
Capture = Callable[[Sequence[Call]], Call]  # turns calls into one that replays them
_RESERVED_SHARED_MEMORY = 1024  # bytes that the driver takes from each thread block


@dataclass(frozen=True, kw_only=True)
class DeviceProperties:
    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # bytes that one program may have

    @property
    def fp8(self) -> torch.dtype:
        """The type in which kernels see FP8. Before sm_89 they convert its bits themselves."""
        return torch.float8_e4m3fn if self.capability >= 89 else torch.uint8


@dataclass(frozen=True, kw_only=True)
class MemorySnapshot:
    total: int
    free: int
    taken: int  # by this process since the device was opened
    transient: int  # the most that torch has held beyond what it holds now, since the last reading


class Device(Protocol):
    """One queue of work, which runs in order but not at once."""

    gpu: DeviceProperties
    torch_device: torch.device
    flash_name: str  # of what `flash_attention` calls

    def activate(self) -> None:
        """Make this the calling thread's device."""

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def host_words(self, count: int) -> Tensor:
        """Zeroed int32 that the device can copy from and to while the host goes on."""

    def enqueue(self, calls: Iterable[Call]) -> None: ...

    def record_event(self) -> Call:
        """Return a call that waits for all that has been queued so far."""

    def graph_pool(self) -> Capture:
        """Graphs of one graph_pool share their memory, and must be dropped together."""

    def memory(self) -> MemorySnapshot:
        """Wait for the queue, give unused memory back to the driver, and read what is left."""

    def launch_cuda(self, launch: CudaLaunch) -> None:
        """Launch a CUDA C++ kernel, which is compiled when it is first needed."""

    def flash_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, left: int, right: int
    ) -> tuple[Tensor, Tensor]:
        """Attention within a `flash.Band`, and its log-sums [heads, tokens]. Both are contiguous.

        The other tensors are [tokens or keys, heads or KV heads, head size].
        """


def has_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability(0) >= (8, 0)


class Gpu:
    """Implements `Device`."""

    def __init__(self, index: int) -> None:
        if not torch.cuda.is_available():
            raise StartupError(
                "--backend cuda found no GPU that PyTorch can use. Check nvidia-smi and that "
                "PyTorch is a CUDA build, or use --backend cpu."
            )
        if index >= (count := torch.cuda.device_count()):
            raise StartupError(
                f"This host's ranks need at least {index + 1} GPUs, and {count} can be seen. "
                "Lower --tensor-parallel-size or --pipeline-parallel-size."
            )
        self.torch_device = torch.device("cuda", index)
        self.activate()
        properties = torch.cuda.get_device_properties(index)
        # NVRTC compiles for this one, even where a test makes `gpu` pose as an older card.
        self._real_capability = 10 * properties.major + properties.minor
        self.gpu = DeviceProperties(
            name=properties.name,
            capability=self._real_capability,
            multiprocessors=properties.multi_processor_count,
            shared_memory=properties.shared_memory_per_multiprocessor - _RESERVED_SHARED_MEMORY,
        )
        if self.gpu.capability < 80:
            raise StartupError(
                f"The {self.gpu.name} is sm_{self.gpu.capability}, and --backend cuda needs "
                "sm_80 (Ampere) or later. Use --backend cpu."
            )
        self._free_at_start, _ = torch.cuda.mem_get_info(index)
        self._kernels: dict[CudaKernel, LoadedKernel] = {}
        self.flash_name = "FlashAttention-2"
        if self.gpu.capability == 90 and find_spec("flash_attn_interface"):
            # torch raises a RuntimeError for a package that is not the one it expects.
            with contextlib.suppress(ImportError, RuntimeError):
                torch.nn.attention.activate_flash_attention_impl("FA3")
                self.flash_name = "FlashAttention-3"

    def activate(self) -> None:
        torch.cuda.set_device(self.torch_device)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.torch_device)

    def host_words(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, pin_memory=True)

    def enqueue(self, calls: Iterable[Call]) -> None:
        for call in calls:
            call()

    def record_event(self) -> Call:
        event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        event.record()
        return event.synchronize

    def graph_pool(self) -> Capture:
        # cuBLAS takes a workspace for each stream from the pool of the first graph that needs one.
        # With a stream of their own, no graphs rely on a pool that is dropped before them.
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

        def capture(calls: Sequence[Call]) -> Call:
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog queries events from its own thread, which "global" mode forbids.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                self.enqueue(calls)
            return graph.replay

        return capture

    def memory(self) -> MemorySnapshot:
        torch.cuda.synchronize(self.torch_device)
        transient = torch.cuda.max_memory_allocated(self.torch_device)
        transient -= torch.cuda.memory_allocated(self.torch_device)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        free, total = torch.cuda.mem_get_info(self.torch_device)
        return MemorySnapshot(
            total=total, free=free, taken=self._free_at_start - free, transient=transient
        )

    def launch_cuda(self, launch: CudaLaunch) -> None:
        kernel = launch.kernel
        if kernel not in self._kernels:
            nvrtc = load_nvrtc(str(torch.version.cuda))
            cubin = compile_cubin(nvrtc, kernel, self._real_capability)
            self._kernels[kernel] = LoadedKernel(ctypes.CDLL("libcuda.so.1"), kernel, cubin)
        self._kernels[kernel].launch(launch, torch.cuda.current_stream().cuda_stream)

    def flash_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, left: int, right: int
    ) -> tuple[Tensor, Tensor]:
        out, log_sums, *_ = torch.ops.aten._flash_attention_forward(
            *(queries[None], keys[None], values[None], None, None, len(queries), len(keys)),
            **{"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False, "scale": scale},
            **{"window_size_left": left, "window_size_right": right},
        )
        return out[0].contiguous(), log_sums[0].contiguous()
