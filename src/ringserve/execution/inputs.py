"""From the scheduler's step to the flat arrays that a backend reads."""

from array import array
from collections.abc import Sequence

from ringserve.backends.protocol import Batch, GroupBatch, StateBatch
from ringserve.execution.query_scaling import scale_queries
from ringserve.execution.rope_table import RopeTable
from ringserve.step import Chunk, Segment, Step


def prepare_inputs(step: Step, tables: Sequence[RopeTable], block_size: int) -> Batch:
    """`tables` has one entry for each layer group."""
    token_ids = array("i")
    for chunk in step.chunks:
        token_ids.extend(iter(chunk.token_ids))  # without iter(), an array's type must match
    groups = [
        _prepare_group(step.chunks, group, table, block_size, len(token_ids))
        for group, table in enumerate(tables)
    ]
    for number, table in enumerate(tables):
        if table.query_scaling:
            scale_queries(groups[number], step.chunks, number, table.query_scaling)
    state = _prepare_state(step.chunks) if step.chunks and step.chunks[0].state else None
    return Batch(token_ids, groups, step.logits_requests, state)


def _prepare_state(chunks: list[Chunk]) -> StateBatch:
    runs, blocks, row = array("q"), array("i"), 0
    for chunk in chunks:
        if (run := chunk.state) is not None:
            runs.extend((row, run.num_tokens, chunk.position, run.lag, run.advance, len(blocks)))
            blocks += run.blocks
            row += run.num_tokens
    return StateBatch(runs, blocks)


def _prepare_group(
    chunks: list[Chunk], group: int, table: RopeTable, block_size: int, num_tokens: int
) -> GroupBatch:
    slots: list[int] = []
    chunk_rows: list[int] = []
    segment_rows: list[int] = []
    blocks = array("i")
    positions: list[int] = []  # the RoPE table's first rows: each token's own position
    others: list[int] = []  # the rows after those: where segments rotate their queries
    long_rows: list[slice] = []
    first_row = first_segment = 0
    for chunk in chunks:
        segments, count, position = chunk.segments[group], len(chunk.token_ids), chunk.position
        probe = chunk.probe and group == 0
        chunk_rows += (first_row, count, position, first_segment, len(segments), probe)
        home = segments[-1]
        if count == 1:  # most chunks of a busy step, for which ranges would cost more than the rest
            positions.append(position)
            block, within = divmod(position + home.offset, block_size)
            slots.append(home.blocks[block % len(home.blocks)] * block_size + within)
        else:
            positions += range(position, position + count)
            _add_slots(slots, home, position, count, block_size)
        first_other = num_tokens + len(others)
        for segment in segments:
            rotated_at, moves = segment.query_position, segment.query_moves
            if moves and rotated_at == position:
                rope_row = first_row
            else:
                rope_row = num_tokens + len(others)
                others += range(rotated_at, rotated_at + (count if moves else 1))
            segment_rows += (segment.start, segment.end, segment.offset, segment.near, segment.far)
            segment_rows += (rotated_at, moves, len(blocks), len(segment.blocks), rope_row)
            blocks += segment.blocks
        if chunk.long_rope:
            long_rows.append(slice(first_row, first_row + count))
            long_rows.append(slice(first_other, num_tokens + len(others)))
        first_row += count
        first_segment += len(segments)
    return GroupBatch(
        slots=array("q", slots),
        chunks=array("q", chunk_rows),
        segments=array("q", segment_rows),
        blocks=blocks,
        rope=table.rows(array("q", positions + others), long_rows),
    )


def _add_slots(slots: list[int], home: Segment, position: int, count: int, block_size: int) -> None:
    index = position + home.offset
    end = index + count
    while index < end:
        block, within = divmod(index, block_size)
        run = min(block_size - within, end - index)
        first = home.blocks[block % len(home.blocks)] * block_size + within
        slots += range(first, first + run)
        index += run
