"""RoPE and attention over segments, as `ringserve.step.Segment` defines them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ringserve.backends.protocol import CHUNK_COLUMNS, SEGMENT_COLUMNS, AttentionLayer, GroupBatch
from ringserve.backends.torch.cache import Cache

# Queries whose scores are held at a time; it bounds memory and changes no result.
_QUERY_TILE = 64


@dataclass(frozen=True)
class SegmentView:
    slots: Tensor  # [keys]
    rope: Tensor  # [queries, rotary size]
    mask: Tensor  # [queries, keys]: 0 where the query sees the key, -inf where not


@dataclass(frozen=True)
class ChunkView:
    rows: slice  # of the step's tokens
    segments: list[SegmentView]
    probe: bool


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Rotate x [tokens, heads, head size] by rope [tokens, cosines and sines]."""
    cos, sin = rope[:, None, :].chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def view_chunks(group: GroupBatch, block_size: int, window: int | None) -> list[ChunkView]:
    """Work out which slots each query sees, in layers with the given window of their own."""
    segments = records(group.segments, SEGMENT_COLUMNS)
    views = []
    for chunk in records(group.chunks, CHUNK_COLUMNS):
        own = segments[chunk["first_segment"] : chunk["first_segment"] + chunk["num_segments"]]
        views.append(
            ChunkView(
                rows=slice(chunk["first_row"], chunk["first_row"] + chunk["num_tokens"]),
                segments=[_view_segment(group, chunk, each, block_size, window) for each in own],
                probe=bool(chunk["probe"]),
            )
        )
    return views


def records(flat: Sequence[int], columns: Sequence[str]) -> list[dict[str, int]]:
    width = len(columns)
    return [
        dict(zip(columns, flat[i : i + width], strict=True)) for i in range(0, len(flat), width)
    ]


def _view_segment(
    group: GroupBatch,
    chunk: dict[str, int],
    segment: dict[str, int],
    block_size: int,
    window: int | None,
) -> SegmentView:
    p = segment["start"] + torch.arange(max(segment["end"] - segment["start"], 0))
    index = p + segment["offset"]
    first_block, num_blocks = segment["first_block"], segment["num_blocks"]
    table = torch.tensor(group.blocks[first_block : first_block + num_blocks], dtype=torch.int64)
    slots = table[index // block_size % num_blocks] * block_size + index % block_size

    j = torch.arange(chunk["num_tokens"])
    moved = j * segment["query_moves"]
    t = (chunk["position"] + j)[:, None]
    q = (segment["query_position"] + moved)[:, None]
    visible = (segment["near"] <= t - p) & (t - p < segment["far"])
    if window is not None:
        visible &= q - p < window
    rope = torch.tensor(group.rope)[segment["rope_row"] + moved]
    return SegmentView(slots, rope, torch.where(visible, 0, -torch.inf))


def attend(
    queries: Tensor, chunk: ChunkView, cache: Cache, layer: AttentionLayer
) -> tuple[Tensor, Tensor]:
    """Return the output [tokens, heads * head size], and what the last token gave each key."""
    loaded = [cache.load(layer, segment.slots) for segment in chunk.segments]
    keys = [k.permute(1, 2, 0) for k, _ in loaded]  # [KV heads, head size, keys]
    values = torch.cat([v for _, v in loaded]).transpose(0, 1)  # [KV heads, keys, head size]
    mask = torch.cat([segment.mask for segment in chunk.segments], dim=1)
    # [KV heads, tokens, query heads of each, head size], rotated for each segment
    queries = queries * layer.scale
    rotated = [
        torch.unflatten(
            rotate(queries, segment.rope) if layer.uses_rope else queries, 1, (len(values), -1)
        ).transpose(0, 1)
        for segment in chunk.segments
    ]

    outputs = []
    for first in range(0, len(queries), _QUERY_TILE):
        tile = slice(first, first + _QUERY_TILE)
        scores = torch.cat(
            [
                torch.einsum("htgd,hdk->htgk", q[:, tile], k)
                for q, k in zip(rotated, keys, strict=True)
            ],
            dim=-1,
        )
        if layer.soft_cap is not None:
            scores = torch.tanh(scores / layer.soft_cap) * layer.soft_cap
        weights = _softmax(scores.add_(mask[tile, None, :]), layer.sink_logits)
        outputs.append(torch.einsum("htgk,hkd->thgd", weights, values).flatten(1))
    return torch.cat(outputs), weights[:, -1].sum(dim=(0, 1))


def _softmax(scores: Tensor, sink_logits: Tensor | None) -> Tensor:
    """Over the last axis of [KV heads, tokens, query heads of each, keys]."""
    if sink_logits is None:
        return scores.softmax(dim=-1)
    sinks = sink_logits.view(len(scores), 1, -1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]
