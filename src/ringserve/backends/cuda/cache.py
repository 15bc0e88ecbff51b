"""The pool of KV blocks on the device.

Its bytes are [plane, block, bytes of the plane]. A plane holds one layer of every block, which
keeps a layer's reads within few pages. Where layer groups differ in shape, a plane holds several
layers. A layer's part of a block is [key or value, KV head, slot, head size], so one head's keys in
a block are contiguous. In int8, a float32 scale for each of those vectors follows. In latent
attention a slot's key and latent lie together, as one vector with two scales.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ringserve.backends.cuda.gpu import Device
from ringserve.backends.cuda.kernels import pool
from ringserve.backends.cuda.kernels.transfer import transfer
from ringserve.backends.protocol import AttentionLayer
from ringserve.config import CacheLayout, KvCacheSpec


class PagedKvCache:
    def __init__(self, device: Device, layout: CacheLayout, num_blocks: int) -> None:
        self.layout = layout
        self.num_blocks = num_blocks
        self._device = device
        planes = _count_planes(layout)
        self._bytes = device.zeros((planes, num_blocks, layout.block_bytes // planes), torch.uint8)
        self._views = [self._view(spec) if spec.num_layers else [] for spec in layout.groups]

    def layer(self, layer: AttentionLayer) -> tuple[Tensor, Tensor | None]:
        """[block, key or value, KV head, slot, head size], and its scales if it is int8."""
        views = self._views[layer.group]
        values, *scales = (view[divmod(layer.index, view.shape[1])] for view in views)
        if self.layout.dtype == "fp8":
            values = values.view(self._device.gpu.fp8)
        return values, scales[0] if scales else None

    @property
    def floats(self) -> Tensor:
        """[plane, block, numbers], as recurrent states use the blocks."""
        return self._bytes.view(torch.float32)

    def zero_blocks(self, blocks: Sequence[int]) -> None:
        if len(blocks):
            ids = self._send(np.asarray(blocks), self.num_blocks)
            self._device.enqueue([pool.zero(self._bytes.view(torch.int32), ids)])

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int], group: int) -> None:
        if len(sources):
            slots = np.stack([sources, targets], axis=1)
            pairs = self._send(slots, self.num_blocks * self.layout.block_size)
            layers = self.layout.groups[group].num_layers
            self._device.enqueue(pool.copy(view, layers, pairs) for view in self._views[group])

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        pairs = self._send(np.stack([sources, targets], axis=1), self.num_blocks)
        self._device.enqueue([pool.copy_whole(self._bytes.view(torch.int32), pairs)])

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        with self._staged(blocks) as (host, in_pool):
            self._device.enqueue(map(transfer, in_pool, host))
            self._device.record_event()()
            return host.numpy().tobytes()

    def write_blocks(self, blocks: Sequence[int], data: bytes) -> None:
        with self._staged(blocks) as (host, in_pool):
            host.numpy()[:] = np.frombuffer(data, np.int32).reshape(host.shape)
            self._device.enqueue(map(transfer, host, in_pool))
            self._device.record_event()()

    @contextmanager
    def _staged(self, blocks: Sequence[int]) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Pinned memory for the blocks, and their places in the pool. Each is [plane, words]."""
        check_range(np.asarray(blocks), self.num_blocks, "a block")
        words = self._bytes.view(torch.int32)
        host = self._device.host_words(len(blocks) * self.layout.block_bytes // 4)
        try:
            yield host.view(len(blocks), *words[:, 0].shape), [words[:, each] for each in blocks]
        finally:
            host.zero_()  # torch keeps pinned memory for later

    def _view(self, spec: KvCacheSpec) -> list[Tensor]:
        """Values and any scales, as [plane, layer of it, block, 2, KV head, slot, head size]."""
        layout, size = self.layout, _layer_bytes(self.layout, spec)
        count = self._bytes.shape[2] // size
        layers = torch.unflatten(self._bytes[..., : count * size], 2, (count, size)).transpose(1, 2)
        vectors = spec.num_kv_heads, layout.block_size, -1
        numbers, scales = layers, []
        if layout.dtype == "int8":
            edge = size - 8 * spec.num_kv_heads * layout.block_size
            numbers = layers[..., :edge]
            scales = [torch.unflatten(layers[..., edge:].view(torch.float32), 3, (2, *vectors))]
        if layout.dtype != "fp8":
            numbers = numbers.view(getattr(torch, layout.dtype))
        return [torch.unflatten(numbers, 3, (1 if spec.latent_size else 2, *vectors)), *scales]

    def _send(self, indices: np.ndarray, limit: int) -> Tensor:
        """Queue a copy to the device. torch keeps pinned memory until its copies have run."""
        check_range(indices, limit, "a cache edit")
        host = self._device.host_words(indices.size).view(indices.shape)
        host.numpy()[:] = indices
        sent = self._device.zeros(indices.shape, torch.int32)
        self._device.enqueue([partial(sent.copy_, host, non_blocking=True)])
        return sent


def _layer_bytes(layout: CacheLayout, spec: KvCacheSpec) -> int:
    return layout.block_size * replace(spec, num_layers=1).token_bytes(layout.dtype)


def _count_planes(layout: CacheLayout) -> int:
    """The most equal parts of a block such that no layer of any group lies across two."""

    def fits(planes: int) -> bool:
        size = layout.block_bytes // planes
        return layout.block_bytes % (16 * planes) == 0 and all(
            size // _layer_bytes(layout, spec) * planes >= spec.num_layers for spec in layout.groups
        )

    return max(filter(fits, range(1, max(spec.num_layers for spec in layout.groups) + 1)))


def check_range(indices: np.ndarray, limit: int, what: str) -> None:
    """An out-of-bounds access on the GPU would end the CUDA context, and every request with it."""
    if indices.size and not 0 <= indices.min() <= indices.max() < limit:
        raise ValueError(f"{what} is out of range")
