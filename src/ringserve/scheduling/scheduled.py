"""What one sequence computes in one step, and the limits on a step."""

from array import array
from dataclasses import dataclass

from ringserve.scheduling.sequence import Sequence
from ringserve.step import UNBOUNDED, Chunk

CPU_PREFILL_QUANTUM, GPU_PREFILL_QUANTUM = 10, 256

_NO_POSITIONS = range(0)
_NO_TOKENS = array("i")


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_num_seqs: int  # in one step, and requests running
    max_tokens: int  # in one step
    max_logits_requests: int  # in one step
    reservable_blocks: int  # for rings; the rest of the pool fits the longest ordinary sequence
    long_rope_after: int = UNBOUNDED  # longer sequences use a longrope model's long factors
    # The prefill tokens that take as long as one to three steps of decoding, by the hardware.
    prefill_quantum: int = CPU_PREFILL_QUANTUM
    stages: int = 1  # of a pipeline; the sequences are shared among this many steps


class ScheduledSequence:
    """The positions `start..end-1` of a sequence, and after them those of `draft`.

    With `has_placeholder` it holds one position, whose token the previous step has yet to sample.
    """

    __slots__ = (
        *("has_placeholder", "chunks", "draft", "end", "epoch"),
        *("samples", "scored", "sequence", "start"),
    )
    chunks: list[Chunk]  # set once the sequence has its blocks

    def __init__(self, sequence: Sequence, start: int, end: int) -> None:
        num_tokens = sequence.num_tokens
        self.sequence = sequence
        self.start = start
        self.end = end
        self.epoch = sequence.epoch
        self.has_placeholder = end > num_tokens
        self.samples = end >= num_tokens
        # The positions whose logits score a known token.
        self.scored = _NO_POSITIONS
        if sequence.scored_from < end:
            self.scored = range(max(start, sequence.scored_from), min(end, num_tokens - 1))
        self.draft = _NO_TOKENS

    @property
    def is_void(self) -> bool:
        """Whether the sequence ended, was rewound or was preempted while the step ran."""
        return self.epoch != self.sequence.epoch
