"""A batch as the arrays that the native executor reads and fills."""

from array import array
from itertools import accumulate, pairwise

import numpy as np

from ringserve.backends.cpu.logits_requests import LogitsRequests
from ringserve.backends.protocol import CHUNK_COLUMNS, SEGMENT_COLUMNS, Batch, GroupBatch
from ringserve.step import StepResult

_PROBE = CHUNK_COLUMNS.index("probe")


class NativeStep:
    def __init__(self, batch: Batch, vocab_size: int) -> None:
        self.logits_requests = LogitsRequests(batch.logits_requests, vocab_size)
        self._bounds = [0, *accumulate(_probed_keys(batch.groups[0]))] if batch.groups else [0]
        self._masses = array("f", [0]) * self._bounds[-1]
        groups = [
            (
                group.slots,
                group.chunks,
                group.segments,
                group.blocks,
                np.ascontiguousarray(group.rope, dtype=np.float32),
                group.rope.shape[1],
            )
            for group in batch.groups
        ]
        self.arrays = (
            groups,
            (batch.state.runs, batch.state.blocks) if batch.state else (b"", b""),
            self.logits_requests.inputs,
            (*self.logits_requests.results, self._masses),
        )

    def result(self) -> StepResult:
        runs = pairwise(self._bounds)
        return StepResult(self.logits_requests.answers(), [self._masses[a:b] for a, b in runs])


def _probed_keys(group: GroupBatch) -> list[int]:
    """How many keys each probing chunk reports."""
    width = len(CHUNK_COLUMNS)
    if not any(group.chunks[_PROBE::width]):
        return []
    chunks = np.frombuffer(group.chunks, [(name, np.int64) for name in CHUNK_COLUMNS])
    segments = np.frombuffer(group.segments, [(name, np.int64) for name in SEGMENT_COLUMNS])
    keys = np.maximum(segments["end"] - segments["start"], 0)
    return [
        int(keys[chunk["first_segment"] :][: chunk["num_segments"]].sum())
        for chunk in chunks[chunks["probe"] != 0]
    ]
