"""The torch backend's weights, cache and steps."""

from collections.abc import Callable, Sequence

import torch

from ringserve.backends.protocol import (
    BackendOptions,
    Batch,
    HostArray,
    HostExpert,
    HostMatrix,
    Operators,
)
from ringserve.backends.torch.cache import Cache
from ringserve.backends.torch.experts import Expert
from ringserve.backends.torch.formats import Linear, to_tensor
from ringserve.backends.torch.operators import HeadMatrices, TorchOperators
from ringserve.config import CacheLayout
from ringserve.step import StepResult


class TorchBackend:
    """Implements `ringserve.backends.protocol.Backend`."""

    _cache: Cache
    _forward: Callable[[Operators], None]

    def __init__(self, options: BackendOptions) -> None:
        if options.threads is not None:
            torch.set_num_threads(options.threads)
        self._dtype: torch.dtype = getattr(torch, options.quantization or options.dtype)
        self.description = f"torch ({torch.get_num_threads()} threads)"
        self.device = str(torch.get_default_device())
        self.weight_bytes = 0

    def load_vector(self, values: HostArray) -> torch.Tensor:
        vector = to_tensor(values)
        self.weight_bytes += vector.nbytes
        return vector

    def load_linear(self, parts: Sequence[HostMatrix], bias: HostArray | None = None) -> Linear:
        linear = Linear(parts, bias, self._dtype)
        self.weight_bytes += linear.nbytes
        return linear

    def load_gated(self, gate: HostMatrix, up: HostMatrix) -> Linear:
        return self.load_linear([gate, up])

    def load_heads(self, matrices: HostArray) -> HeadMatrices:
        return HeadMatrices([self.load_linear([matrix]) for matrix in matrices], matrices.shape[2])

    def load_router(self, weight: HostArray, bias: HostArray | None = None) -> Linear:
        linear = Linear([weight], bias, torch.float32)
        self.weight_bytes += linear.nbytes
        return linear

    def load_experts(self, count: int, read: Callable[[int], HostExpert]) -> list[Expert]:
        return [
            Expert(
                self.load_linear([each.gate, each.up], each.gate_up_bias),
                self.load_linear([each.down], each.down_bias),
            )
            for each in map(read, range(count))
        ]

    def allocate_cache(self, layout: CacheLayout, num_blocks: int) -> None:
        self._cache = Cache(layout, num_blocks)

    def compile(self, forward: Callable[[Operators], None]) -> None:
        self._forward = forward

    def run(self, batch: Batch) -> StepResult:
        operators = TorchOperators(batch, self._cache)
        self._forward(operators)
        return operators.result()

    def zero_blocks(self, blocks: Sequence[int]) -> None:
        self._cache.zero_blocks(blocks)

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int], group: int = 0) -> None:
        self._cache.copy_slots(sources, targets, group)

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._cache.copy_blocks(sources, targets)

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        return self._cache.read_blocks(blocks)

    def write_blocks(self, blocks: Sequence[int], data: bytes) -> None:
        self._cache.write_blocks(blocks, data)

    def wipe_scratch(self) -> None:
        """No buffer outlives its step: each goes back to the allocator when `run` returns."""
