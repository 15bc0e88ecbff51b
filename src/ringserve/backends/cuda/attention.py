"""The launches of one layer's attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ringserve.backends.cuda.cache import PagedKvCache
from ringserve.backends.cuda.gpu import DeviceProperties
from ringserve.backends.cuda.kernels.attention import merge_splits, paged_attention, probe_attention
from ringserve.backends.cuda.kernels.launch import Launch, launch, power_of_two
from ringserve.backends.cuda.shapes import SHORT_CHUNK, BatchShape, Tile, Tiling
from ringserve.backends.cuda.staging import Sections
from ringserve.backends.cuda.workspace import Activations, Workspace
from ringserve.backends.protocol import AttentionLayer

_TRITON_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@dataclass(frozen=True)
class Attention:
    gpu: DeviceProperties
    cache: PagedKvCache
    workspace: Workspace
    shape: BatchShape
    sections: Sections
    tiling: Tiling

    def launches(
        self, queries: Activations, layer: AttentionLayer, out: Tensor
    ) -> Iterator[Launch]:
        layout, workspace, tokens = self.cache.layout, self.workspace, self.shape.tokens
        own, spare = self.sections.groups[layer.group], self.sections.spare_splits
        decode, prefill = self.tiling.decode, self.tiling.prefill
        heads = {
            "log_sums": self._floats("log sums", queries.max_rows, layer.num_heads),
            "KV_HEADS": layout.num_kv_heads,
            "GROUP": layer.num_heads // layout.num_kv_heads,
            "HEAD": layout.head_size,
            "SPAN": power_of_two(layout.head_size, 16),
        }
        scoring = heads | self._scoring(queries.tensor, layer, out.dtype)
        mixing = {"out": out, "value_scale": self._fp8_scale(layer.value_scale)}

        if self.shape.prefill:
            # Every long chunk may end in a tile that is not full.
            max_tiles = min(tokens, tokens // prefill.tokens + tokens // (SHORT_CHUNK + 1) + 1)
            yield launch(
                paged_attention,
                (max_tiles, layout.num_kv_heads),
                tiles=workspace.inputs[own.prefill_tiles],
                partials=None,
                partial_log_sums=None,
                **scoring | mixing | _sizes(prefill),
            )
        # A tile that is split has at least as many spare programs as own ones.
        partial_rows = 2 * spare * layout.num_kv_heads * decode.rows
        partials = {
            "partials": self._floats("partials", partial_rows, layout.head_size),
            "partial_log_sums": self._floats("partial log sums", partial_rows),
        }
        yield launch(
            paged_attention,
            (self.shape.short_tokens + spare, layout.num_kv_heads),
            tiles=workspace.inputs[own.decode_tiles],
            **scoring | mixing | partials | _sizes(decode),
        )
        yield launch(
            merge_splits,
            (self.shape.short_tokens, layer.num_heads),
            out=out,
            records=workspace.inputs[own.merges],
            ROWS=decode.rows,
            **heads | partials,
        )
        if self.shape.probes and layer.group == 0:
            yield launch(
                probe_attention,
                (2 * self.gpu.multiprocessors,),
                mass=workspace.outputs[workspace.result_words :].view(torch.float32),
                header=workspace.inputs[self.sections.probes],
                **scoring | _sizes(decode) | {"num_stages": 1},
            )

    def _scoring(
        self, queries: Tensor, layer: AttentionLayer, dtype: torch.dtype
    ) -> dict[str, Any]:
        layout, inputs = self.cache.layout, self.workspace.inputs
        if layout.dtype == "fp8" and dtype == torch.bfloat16:
            dtype = torch.float16  # one instruction widens two codes to it; bfloat16 takes four
        pool, scales = self.cache.layer(layer.index)
        return {
            "queries": queries,
            "pool": pool.view(self.gpu.fp8) if layout.dtype == "fp8" else pool,
            "scales": scales,
            "inputs": inputs,
            "angles": inputs.view(torch.float32),
            "scale": layer.scale * self._fp8_scale(layer.key_scale),
            "cap": None if layer.soft_cap is None else float(layer.soft_cap),
            "DTYPE": _TRITON_TYPES[dtype],
            "STRIDE": queries.stride(0),
            "ROTARY": self.shape.rotary[layer.group],
            "BLOCK": layout.block_size,
            "WINDOW": layer.window,
        }

    def _fp8_scale(self, scale: float) -> float:
        return float(scale) if self.cache.layout.dtype == "fp8" else 1.0

    def _floats(self, name: str, *shape: int) -> Tensor:
        return self.workspace.scratch(name, shape, torch.float32)


def _sizes(tile: Tile) -> dict[str, Any]:
    return {
        "ROWS": tile.rows,
        "KEYS": tile.keys,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
