"""What the stages share: the sizes that they run at, and the GPU's bandwidth."""

import gc
import time
from dataclasses import dataclass, field
from functools import partial

import torch

from benchmarks.gpu.models import SHAPES, model_of
from ringserve.backends.cuda.gpu import Device
from ringserve.backends.protocol import BackendOptions
from ringserve.models.sharding import cache_layout

SINKS = 4


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The tests shrink these, to run every stage in Triton's interpreter."""

    shapes: dict[str, dict] = field(default_factory=SHAPES.copy)
    dtype: str = "bfloat16"
    window: int = 4096
    batch: int = 32
    max_sequences: int = 256
    max_tokens: int = 2048
    utilization: float = 0.97
    steps: int = 64
    layers: int = 8  # with data of their own in a kernel's timing, so that L2 does not hold it all
    passes: int = 16  # over those layers, so that the GPU takes longer than the host
    copy_bytes: int = 1 << 30

    def options(self, cache: str | None = None) -> BackendOptions:
        """For a backend with the attention of the 8B shape."""
        settings = self.shapes["8B"]
        return BackendOptions(
            **{"dtype": self.dtype, "quantization": None, "threads": None},
            **{"max_tokens": self.max_tokens, "max_logits_requests": 1},
            layout=cache_layout(model_of(settings), 16, cache or self.dtype),
            num_heads=settings["num_attention_heads"],
        )


def copy_bandwidth(device: Device, sizes: Sizes) -> float:
    """Bytes read and written in a second by a plain copy, which is printed too."""
    source, target = (device.zeros((sizes.copy_bytes,), torch.uint8) for _ in range(2))
    times = []
    for _ in range(3):
        began = time.perf_counter()
        device.enqueue([partial(target.copy_, source)] * 10)
        device.record_event()()
        times.append(time.perf_counter() - began)
    del source, target
    release(device)
    bandwidth = 20 * sizes.copy_bytes / min(times)
    print(f"{device.gpu.name}, torch {torch.__version__}: a copy moves {bandwidth / 1e9:,.0f} GB/s")
    return bandwidth


def release(device: Device) -> None:
    gc.collect()
    device.memory()


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
