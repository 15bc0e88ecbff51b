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
        self.floats = self._pool.view(torch.float32)  # as recurrent states use the blocks
        self._views = [self._view(spec) for spec in layout.groups]

    def store(self, layer: AttentionLayer, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        place = self._place(layer, slots)
        for x, (numbers, scales), scale in zip(
            (keys, values), self._parts(layer), (layer.key_scale, layer.value_scale), strict=True
        ):
            if scales is not None:
                numbers[place], scales[place] = quantize(x)
            elif self.layout.dtype == "fp8":
                numbers[place] = encode_fp8(x, scale)
            else:
                numbers[place] = x.to(numbers.dtype)

    def load(self, layer: AttentionLayer, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Return keys and values, each [slots, KV heads, size] in float32."""
        place = self._place(layer, slots)

        def widen(numbers: Tensor, scales: Tensor | None, fp8_scale: float) -> Tensor:
            if scales is not None:
                return numbers[place] * scales[place]
            if self.layout.dtype == "fp8":
                return decode_fp8(numbers[place], fp8_scale)
            return numbers[place].float()

        key_part, value_part = self._parts(layer)
        keys, values = widen(*key_part, layer.key_scale), widen(*value_part, layer.value_scale)
        if self.layout.groups[layer.group].latent_size:
            keys = torch.cat([keys, values], dim=-1)
        return keys, values

    def locate_state(self, blocks: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
        """The index into `floats` of some consecutive numbers of a state."""
        numbers, size = torch.arange(first, first + count), self.floats.shape[1]
        return blocks[numbers // size], numbers % size

    def zero_blocks(self, blocks: Sequence[int]) -> None:
        self._pool[list(blocks)] = 0

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int], group: int) -> None:
        size = self.layout.block_size
        for source, target in zip(sources, targets, strict=True):
            for view in self._views[group]:
                view[target // size, :, target % size] = view[source // size, :, source % size]

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._pool[list(targets)] = self._pool[list(sources)]

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        return self._pool[list(blocks)].cpu().numpy().tobytes()

    def write_blocks(self, blocks: Sequence[int], data: bytes) -> None:
        rows = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(len(blocks), -1)
        self._pool[list(blocks)] = rows.to(self._pool.device)

    def _view(self, spec: KvCacheSpec) -> list[Tensor]:
        """The numbers of each token's keys and then values, and in int8 their scales."""
        name = "uint8" if self.layout.dtype == "fp8" else self.layout.dtype
        parts = [(getattr(torch, name), spec.head_size + spec.value_size)]
        parts += [(torch.float32, 2)] * (name == "int8")
        views, start = [], 0
        for dtype, width in parts:
            shape = spec.num_layers, self.layout.block_size, spec.num_kv_heads * width
            end = start + math.prod(shape) * dtype.itemsize
            views.append(torch.unflatten(self._pool[:, start:end].view(dtype), 1, shape))
            start = end
        return views

    def _parts(self, layer: AttentionLayer) -> list[tuple[Tensor, Tensor | None]]:
        """Keys and values as [block, layer, token, KV head, size], each with any scales."""
        spec = self.layout.groups[layer.group]

        def halves(view: Tensor, key_size: int) -> list[Tensor]:
            both = view.tensor_split([spec.num_kv_heads * key_size], dim=3)
            return [torch.unflatten(half, 3, (spec.num_kv_heads, -1)) for half in both]

        numbers, *scaled = self._views[layer.group]
        scales: Sequence[Tensor | None] = halves(scaled[0], 1) if scaled else (None, None)
        return list(zip(halves(numbers, spec.head_size), scales, strict=True))

    def _place(self, layer: AttentionLayer, slots: Tensor) -> tuple[Tensor, int, Tensor]:
        return slots // self.layout.block_size, layer.index, slots % self.layout.block_size
