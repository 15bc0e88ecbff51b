"""Steps and their results as lists of typed arrays.

This is not msgspec, because the arrays here are sent as they are and can each be zeroed, and
because msgspec cannot read annotations such as `array[int]` before Python 3.12.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any

import numpy as np

from ringserve.backends.protocol import Batch, GroupBatch, StateBatch
from ringserve.execution.ranks.channel import Arrays
from ringserve.step import (
    CacheEdit,
    CopyBlocks,
    CopySlots,
    LogitsRequest,
    SamplingMetadata,
    ScoredToken,
    StepResult,
    ZeroBlocks,
)

_SAMPLING_TABLES = [field.name for field in fields(SamplingMetadata) if field.default is None]
_SAMPLING_NUMBERS = {
    field.name: int if isinstance(field.default, int) else float
    for field in fields(SamplingMetadata)
    if field.default is not None
}
_NONE = -1
_WHOLE_BLOCKS = {ZeroBlocks: -1, CopyBlocks: -2}  # in place of the layer group of a CopySlots


def encode_edits(edits: Sequence[CacheEdit]) -> Arrays:
    groups = [e.group if isinstance(e, CopySlots) else _WHOLE_BLOCKS[type(e)] for e in edits]
    arrays: Arrays = [array("q", groups)]
    for edit in edits:
        lists = [edit.blocks] if isinstance(edit, ZeroBlocks) else [edit.sources, edit.targets]
        arrays += [array("q", values) for values in lists]
    return arrays


def encode_batch(batch: Batch, *, token_ids: bool, sampling: bool) -> Arrays:
    """Only ranks that embed get `token_ids`, and only the one that samples gets `sampling`."""
    arrays: Arrays = [
        batch.token_ids if token_ids else array("i", [0]) * len(batch.token_ids),
        array("q", [request.row for request in batch.logits_requests]),
        array("q", [group.rope.shape[1] for group in batch.groups]),
    ]
    for group in batch.groups:
        rope = array("f", group.rope.tobytes())
        arrays += [group.slots, group.chunks, group.segments, group.blocks, rope]
    arrays += [batch.state.runs, batch.state.blocks] if batch.state else [array("q"), array("i")]
    return arrays + (_encode_sampling(batch.logits_requests) if sampling else [])


def decode_step(message: Arrays) -> tuple[list[CacheEdit], Batch | None]:
    """Read edits, and the batch that may follow them."""
    arrays = iter(message)
    edits = [_decode_edit(group, arrays) for group in next(arrays)]
    if (token_ids := next(arrays, None)) is None:
        return edits, None
    logits_requests = [LogitsRequest(row) for row in next(arrays)]
    groups = []
    for rotary_size in next(arrays):
        slots, chunks, segments, blocks, rope = islice(arrays, 5)
        table = np.frombuffer(rope, np.float32).reshape(-1, rotary_size)
        groups.append(GroupBatch(slots, chunks, segments, blocks, table))
    state = StateBatch(*islice(arrays, 2))
    if (integers := next(arrays, None)) is not None:
        _decode_sampling(logits_requests, iter(integers), iter(next(arrays)), arrays)
    return edits, Batch(token_ids, groups, logits_requests, state if state.runs else None)


def encode_result(tokens: Sequence[ScoredToken], attention: Sequence[Sequence[float]]) -> Arrays:
    integers, logprobs = array("q"), array("d")
    for token in tokens:
        integers.extend([token.token_id, token.rank, len(token.top), *(i for i, _ in token.top)])
        logprobs.extend([token.logprob, *(logprob for _, logprob in token.top)])
    return [integers, logprobs, *(array("f", masses) for masses in attention)]


def decode_result(message: Arrays) -> StepResult:
    integers, logprobs = iter(message[0]), iter(message[1])
    tokens = []
    for token_id in integers:
        token = ScoredToken(token_id, next(logprobs), next(integers))
        if count := next(integers):
            token.top = [(next(integers), next(logprobs)) for _ in range(count)]
        tokens.append(token)
    return StepResult(tokens, list(message[2:]))


def _decode_edit(group: int, arrays: Iterator["array[Any]"]) -> CacheEdit:
    if group == _WHOLE_BLOCKS[ZeroBlocks]:
        return ZeroBlocks(next(arrays).tolist())
    sources, targets = next(arrays).tolist(), next(arrays).tolist()
    return CopySlots(sources, targets, group) if group >= 0 else CopyBlocks(sources, targets)


def _encode_sampling(logits_requests: Sequence[LogitsRequest]) -> Arrays:
    integers, numbers = array("q"), array("d")
    tables: Arrays = []
    for request in logits_requests:
        logprobs = _NONE if request.logprobs is None else request.logprobs
        integers.extend([request.target, logprobs, request.sampling is not None])
        if request.sampling is not None:
            numbers.extend(getattr(request.sampling, name) for name in _SAMPLING_NUMBERS)
            given = [getattr(request.sampling, name) for name in _SAMPLING_TABLES]
            integers.extend(table is not None for table in given)
            tables += [table for table in given if table is not None]
    return [integers, numbers, *tables]


def _decode_sampling(
    logits_requests: list[LogitsRequest],
    integers: Iterator[int],
    numbers: Iterator[float],
    tables: Iterator["array[Any]"],
) -> None:
    for request in logits_requests:
        request.target, logprobs, samples = islice(integers, 3)
        request.logprobs = None if logprobs == _NONE else logprobs
        if samples:
            request.sampling = sampling = SamplingMetadata()
            for name, kind in _SAMPLING_NUMBERS.items():
                setattr(sampling, name, kind(next(numbers)))
            for name in _SAMPLING_TABLES:
                setattr(sampling, name, next(tables) if next(integers) else None)
