"""The pool of KV blocks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ringserve.backends.protocol import AttentionLayer
from ringserve.backends.torch.formats import decode_fp8, encode_fp8, quantize
from ringserve.config import CacheLayout, KvCacheSpec


class Cache:
    """Blocks of bytes, which each layer group views in its own shape."""

    def __init__(self, layout: CacheLayout, num_blocks: int) -> None:
        self.layout = layout
        self._pool = torch.zeros(num_blocks, layout.block_bytes, dtype=torch.uint8)
        self._views = [self._view(spec) for spec in layout.groups]

    def store(self, layer: AttentionLayer, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        pairs, place = torch.stack([keys, values], dim=1), self._place(layer, slots)
        numbers, *scales = self._views[layer.group]
        if scales:
            numbers[place], scales[0][place] = quantize(pairs)
        elif self.layout.dtype == "fp8":
            numbers[place] = encode_fp8(pairs, _fp8_scales(layer))
        else:
            numbers[place] = pairs.to(numbers.dtype)

    def load(self, layer: AttentionLayer, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Return keys and values, each [slots, KV heads, head size] in float32."""
        place = self._place(layer, slots)
        pairs, *scales = (view[place] for view in self._views[layer.group])
        if scales:
            pairs = pairs * scales[0]
        elif self.layout.dtype == "fp8":
            pairs = decode_fp8(pairs, _fp8_scales(layer))
        return pairs[:, 0].float(), pairs[:, 1].float()

    def zero_blocks(self, blocks: Sequence[int]) -> None:
        self._pool[list(blocks)] = 0

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int], group: int) -> None:
        size = self.layout.block_size
        for source, target in zip(sources, targets, strict=True):
            for view in self._views[group]:
                view[target // size, :, target % size] = view[source // size, :, source % size]

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        return self._pool[list(blocks)].cpu().numpy().tobytes()

    def _view(self, spec: KvCacheSpec) -> list[Tensor]:
        """[block, layer, token, key or value, KV head, head size], and in int8 the scales."""
        name = "uint8" if self.layout.dtype == "fp8" else self.layout.dtype
        parts = [(getattr(torch, name), spec.head_size), *[(torch.float32, 1)] * (name == "int8")]
        views, start = [], 0
        for dtype, width in parts:
            shape = spec.num_layers, self.layout.block_size, 2, spec.num_kv_heads, width
            end = start + math.prod(shape) * dtype.itemsize
            views.append(torch.unflatten(self._pool[:, start:end].view(dtype), 1, shape))
            start = end
        return views

    def _place(self, layer: AttentionLayer, slots: Tensor) -> tuple[Tensor, int, Tensor]:
        return slots // self.layout.block_size, layer.index, slots % self.layout.block_size


def _fp8_scales(layer: AttentionLayer) -> Tensor:
    return torch.tensor([layer.key_scale, layer.value_scale])[:, None, None]
