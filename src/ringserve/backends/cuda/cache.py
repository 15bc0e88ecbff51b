"""The pool of KV blocks on the device; `kernels.pool` gives its shape."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ringserve.backends.cuda.gpu import Device
from ringserve.backends.cuda.kernels import pool
from ringserve.config import CacheLayout


class PagedKvCache:
    def __init__(self, device: Device, layout: CacheLayout, num_blocks: int) -> None:
        self.layout = layout
        self.num_blocks = num_blocks
        self._device = device
        shape = (layout.layers_per_group, num_blocks, 2, layout.num_kv_heads, layout.block_size)
        dtype = torch.uint8 if layout.dtype == "fp8" else getattr(torch, layout.dtype)
        self._values = device.zeros((*shape, layout.head_size), dtype)
        self._scales = device.zeros((*shape, 1), torch.float32) if dtype == torch.int8 else None
        self._tensors = [self._values] if self._scales is None else [self._values, self._scales]

    def layer(self, index: int) -> tuple[Tensor, Tensor | None]:
        """One layer's keys and values, and their scales if they are int8."""
        return self._values[index], None if self._scales is None else self._scales[index]

    def zero_blocks(self, blocks: Sequence[int]) -> None:
        if len(blocks):
            ids = self._send(np.asarray(blocks), self.num_blocks)
            self._device.enqueue(pool.zero(tensor, ids) for tensor in self._tensors)

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        if len(sources):
            slots = np.stack([sources, targets], axis=1)
            pairs = self._send(slots, self.num_blocks * self.layout.block_size)
            self._device.enqueue(pool.copy(tensor, pairs) for tensor in self._tensors)

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        """In the torch backend's order, so that the two can be compared."""
        self._device.record_event()()
        return b"".join(
            tensor[:, block].cpu().permute(0, 3, 1, 2, 4).flatten().view(torch.uint8).numpy().data
            for block in blocks
            for tensor in self._tensors
        )

    def _send(self, indices: np.ndarray, limit: int) -> Tensor:
        """Queue a copy to the device. torch keeps pinned memory until its copies have run."""
        check_range(indices, limit, "a cache edit")
        host = self._device.host_words(indices.size).view(indices.shape)
        host.numpy()[:] = indices
        sent = self._device.zeros(indices.shape, torch.int32)
        self._device.enqueue([partial(sent.copy_, host, non_blocking=True)])
        return sent


def check_range(indices: np.ndarray, limit: int, what: str) -> None:
    """A kernel that strays ends the CUDA context, and every request with it."""
    if indices.size and not 0 <= indices.min() <= indices.max() < limit:
        raise ValueError(f"{what} is out of range")
