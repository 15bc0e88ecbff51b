"""The launches of one layer's attention."""

from collections.abc import Iterator
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ringserve.backends.cuda import flash
from ringserve.backends.cuda.gpu import Call
from ringserve.backends.cuda.kernels import decode_attention
from ringserve.backends.cuda.kernels.attention import merge_splits, paged_attention, probe_attention
from ringserve.backends.cuda.kernels.launch import Launch, launch_with, power_of_two
from ringserve.backends.cuda.nvrtc import CudaLaunch
from ringserve.backends.cuda.resources import StepResources
from ringserve.backends.cuda.shapes import SHORT_CHUNK, BatchShape
from ringserve.backends.cuda.staging import Sections
from ringserve.backends.cuda.tiling import Tile, Tiling
from ringserve.backends.cuda.workspace import Activations
from ringserve.backends.protocol import AttentionLayer

_TRITON_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class AttentionLaunches:
    def __init__(
        self,
        resources: StepResources,
        shape: BatchShape,
        sections: Sections,
        tiling: Tiling,
        layer: AttentionLayer,
        queries: Activations,
        out: Tensor,
    ) -> None:
        self._device, self._workspace = resources.device, resources.workspace
        self._shape, self._tiling, self._layer = shape, tiling, layer
        self._sections, self._own = sections, sections.groups[layer.group]
        self._max_rows, self._out = queries.max_rows, out
        self._cache_dtype = resources.cache.layout.dtype
        self._inputs = inputs = resources.workspace.inputs
        pool, scales = resources.cache.layer(layer)
        spec = resources.cache.layout.groups[layer.group]
        self._kv_heads, self._head_size = layer.num_heads // tiling.group, spec.head_size
        fp8 = self._cache_dtype == "fp8"
        # One instruction widens two FP8 codes to float16, while bfloat16 takes four.
        operands = torch.float16 if fp8 and out.dtype == torch.bfloat16 else out.dtype
        # A tile that is split has at least as many spare programs as own ones.
        partial_rows = 2 * self._own.spare_splits * self._kv_heads * tiling.decode.rows
        # Each kernel takes those of these that it has a parameter for.
        self._common: dict[str, Any] = {
            "queries": queries.tensor,
            "out": out,
            "log_sums": self._floats("log sums", queries.max_rows, layer.num_heads),
            "partials": self._floats("partials", partial_rows, spec.value_size),
            "partial_log_sums": self._floats("partial log sums", partial_rows),
            "pool": pool,
            "scales": scales,
            "sink_logits": layer.sink_logits,
            "inputs": inputs,
            "angles": inputs.view(torch.float32),
            "scale": float(layer.scale * (layer.key_scale if fp8 else 1)),
            "value_scale": float(layer.value_scale if fp8 else 1),
            "latent_factor": float(layer.value_scale / layer.key_scale if fp8 else 1),
            "cap": None if layer.soft_cap is None else float(layer.soft_cap),
            "DTYPE": _TRITON_TYPES[operands],
            "STRIDE": queries.tensor.stride(0),
            "KV_HEADS": self._kv_heads,
            "GROUP": tiling.group,
            "HEAD": self._head_size,
            "SPAN": power_of_two(self._head_size, 16),
            "LATENT": spec.latent_size,
            "VALUE": spec.value_size,
            "VALUE_SPAN": power_of_two(spec.value_size, 16),
            "ROTARY": shape.rotary[layer.group] * layer.uses_rope,
            "BLOCK": resources.cache.layout.block_size,
            "BLOCK_STRIDE": pool.stride(0),
            "WINDOW": layer.window,
        }

    def prefill(self) -> Iterator[Call]:
        if self._tiling.flash_tokens:  # first, since it resets the log-sums of all rows
            yield self._flash()
        tokens, tile = self._shape.tokens, self._tiling.prefill
        # Every long chunk may end in a tile that is not full.
        max_tiles = min(tokens, tokens // tile.tokens + tokens // (SHORT_CHUNK + 1) + 1)
        yield launch_with(
            paged_attention,
            (max_tiles, self._kv_heads),
            self._common,
            tiles=self._inputs[self._own.prefill_tiles],
            partials=None,
            partial_log_sums=None,
            **_sizes(tile),
        )

    def decode(self) -> Call:
        grid = self._shape.short_tokens + self._own.spare_splits, self._kv_heads
        tiles, tile = self._inputs[self._own.decode_tiles], self._tiling.decode
        if self._tiling.cuda_decode:
            return self._cuda_decode(grid, tiles)
        return launch_with(paged_attention, grid, self._common, tiles=tiles, **_sizes(tile))

    def merge(self) -> Launch:
        return launch_with(
            merge_splits,
            (self._shape.short_tokens, self._layer.num_heads),
            self._common,
            records=self._inputs[self._own.merges],
            ROWS=self._tiling.decode.rows,
        )

    def probe(self) -> Launch:
        return launch_with(
            probe_attention,
            (2 * self._device.gpu.multiprocessors,),
            self._common,
            mass=self._workspace.outputs[self._workspace.result_words :].view(torch.float32),
            header=self._inputs[self._sections.probes],
            **_sizes(self._tiling.decode) | {"num_stages": 1},
        )

    def _cuda_decode(self, grid: tuple[int, int], tiles: Tensor) -> CudaLaunch:
        common = self._common
        kernel = decode_attention.specialize(
            self._head_size,
            self._cache_dtype,
            common["queries"].dtype,
            self._out.dtype,
            self._tiling.decode.stages,
            hardware_fp8=self._device.gpu.fp8 != torch.uint8,
        )
        pointers = "queries", "out", "log_sums", "partials", "partial_log_sums", "pool"
        arguments = {name: common[name] for name in (*pointers, "sink_logits", "inputs")} | {
            "tiles": tiles,
            "query_stride": common["STRIDE"],
            "block_bytes": common["BLOCK_STRIDE"] * common["pool"].element_size(),
            "block_shift": common["BLOCK"].bit_length() - 1,
            "kv_heads": self._kv_heads,
            "group": common["GROUP"],
            "rotary": common["ROTARY"],
            "window": common["WINDOW"] or 0,
            "scale": common["scale"],
            "value_scale": common["value_scale"],
            "cap": common["cap"] or 0.0,
        }
        return CudaLaunch(kernel, grid, arguments, self._device.launch_cuda)

    def _flash(self) -> flash.FlashPrefill:
        scratch, dtype = self._workspace.scratch, self._out.dtype
        queries = self._max_rows, self._layer.num_heads, self._head_size
        keys = flash.MAX_KEYS, 2, self._kv_heads, self._head_size
        return flash.FlashPrefill(
            device=self._device,
            bands=self._workspace.bands,
            group=self._layer.group,
            attention=self._common,
            rotated=scratch("rotated", queries, dtype),
            gathered=scratch("gathered", keys, dtype),
            merged=self._floats("merged", *queries),
        )

    def _floats(self, name: str, *shape: int) -> Tensor:
        return self._workspace.scratch(name, shape, torch.float32)


def _sizes(tile: Tile) -> dict[str, Any]:
    # Triton divides its stages between the load from the block table and the load of the keys,
    # which depends on it. So it takes 2n + 1 stages to get n buffers for the keys.
    stages = 2 * tile.stages + 1 if tile.stages > 1 else 1
    return {"ROWS": tile.rows, "KEYS": tile.keys, "num_warps": tile.warps, "num_stages": stages}
