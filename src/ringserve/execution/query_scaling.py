"""Queries that grow with their position, as in Ministral 3."""

import numpy as np
import numpy.typing as npt

from ringserve.backends.protocol import SEGMENT_COLUMNS, GroupBatch
from ringserve.models.rope import QueryScaling
from ringserve.step import UNBOUNDED, Chunk, Segment

_ROPE_ROW = SEGMENT_COLUMNS.index("rope_row")


def scale_queries(batch: GroupBatch, chunks: list[Chunk], group: int, rule: QueryScaling) -> None:
    """Point each segment at scaled copies of its RoPE rows, since keys use the originals too."""
    tables, num_rows, entry = [batch.rope], len(batch.rope), _ROPE_ROW
    for chunk in chunks:
        segments = chunk.segments[group]
        periods = _cache_positions(segments[0], len(chunk.token_ids)) // rule.period
        factors = (1 + rule.beta * np.log1p(periods)).astype(np.float32)[:, None]
        for segment in segments:
            if periods[-1] > 0:
                own = factors if segment.query_moves else factors[:1]
                tables.append(batch.rope[batch.segments[entry] :][: len(own)] * own)
                batch.segments[entry] = num_rows
                num_rows += len(own)
            entry += len(SEGMENT_COLUMNS)
    batch.rope = np.concatenate(tables)


def _cache_positions(oldest: Segment, count: int) -> npt.NDArray[np.int64]:
    """On a ring, a token's position is its place in the cache: its distance from the oldest key."""
    is_ordinary = oldest.near == 0 and oldest.far == UNBOUNDED
    first = oldest.query_position - (0 if is_ordinary else oldest.start)
    return np.minimum(first + np.arange(count) * oldest.query_moves, oldest.far - 1)
