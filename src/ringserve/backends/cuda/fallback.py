"""The torch backend on the GPU, for when a kernel has failed the self-check."""

from collections.abc import Callable, Sequence

import torch

from ringserve.backends.cuda.gpu import Device
from ringserve.backends.cuda.memory import pool_bytes
from ringserve.backends.protocol import (
    BackendOptions,
    Batch,
    HostArray,
    HostExpert,
    HostMatrix,
    Operators,
    Weight,
)
from ringserve.backends.torch import TorchBackend
from ringserve.backends.torch.formats import Linear
from ringserve.config import CacheLayout
from ringserve.step import StepResult

# Its steps allocate as they go, and more for longer contexts, so no pass can find their peak.
_SHARE_FOR_STEPS = 0.15


class FallbackBackend(TorchBackend):
    """Also implements `ringserve.backends.device.DeviceBackend`, one step at a time."""

    def __init__(self, options: BackendOptions, device: Device, failure: str) -> None:
        super().__init__(options)
        self._utilization = options.gpu_memory_utilization
        self._device = device
        self._sampled: list[int] = []
        self.device = str(device.torch_device)
        self.description = f"torch ({device.gpu.name}; FALLBACK, since {failure})"

    def load_vector(self, values: HostArray) -> torch.Tensor:
        with self._device.torch_device:
            return super().load_vector(values)

    def load_linear(self, parts: Sequence[HostMatrix], bias: HostArray | None = None) -> Linear:
        with self._device.torch_device:
            return super().load_linear(parts, bias)

    def load_router(self, weight: HostArray, bias: HostArray | None = None) -> Weight:
        with self._device.torch_device:
            return super().load_router(weight, bias)

    def load_experts(self, count: int, read: Callable[[int], HostExpert]) -> Weight:
        with self._device.torch_device:
            return super().load_experts(count, read)

    def measure_pool(self, layout: CacheLayout, forward: Callable[[Operators], None]) -> int:
        memory = self._device.memory()
        return pool_bytes(memory, self._utilization) - int(memory.total * _SHARE_FOR_STEPS)

    def allocate_cache(self, layout: CacheLayout, num_blocks: int) -> None:
        with self._device.torch_device:
            super().allocate_cache(layout, num_blocks)

    def run(self, batch: Batch) -> StepResult:
        self._device.activate()
        for row, token_id in enumerate(batch.token_ids):
            if token_id < 0:
                batch.token_ids[row] = max(0, self._sampled[~token_id])
        with self._device.torch_device:
            result = super().run(batch)
        self._sampled = [token.token_id for token in result.tokens]
        return result

    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        result = self.run(batch)
        return lambda: result
