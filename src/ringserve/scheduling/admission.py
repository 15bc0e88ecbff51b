"""Which waiting sequence starts next, and which running one gives up its blocks."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from ringserve.scheduling.ring import Ring
from ringserve.scheduling.scheduled import Limits
from ringserve.scheduling.sequence import Sequence

MAX_PARTIAL_PROMPTS = 4  # of one key; more would delay every first token and free no request


def _rank(sequence: Sequence) -> tuple[bool, int, int]:
    """Within a key: asks, then requests by priority and arrival. Preemption goes in reverse."""
    return not sequence.in_stream, sequence.priority, sequence.arrival


class WaitingQueue:
    def __init__(self) -> None:
        self.by_owner: dict[str, list[Sequence]] = {}

    def __len__(self) -> int:
        return sum(map(len, self.by_owner.values()))

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self.by_owner.values())

    def add(self, sequence: Sequence) -> None:
        insort(self.by_owner.setdefault(sequence.owner, []), sequence, key=_rank)

    def discard(self, sequence: Sequence) -> None:
        if sequence in (queue := self.by_owner.get(sequence.owner, [])):
            queue.remove(sequence)
            if not queue:
                del self.by_owner[sequence.owner]


@dataclass(slots=True)
class KeyHoldings:
    requests: int = 0  # that are running and not paused
    blocks: int = 0  # held or promised, but for the rings of streams
    partial_prompts: int = 0
    backlog: int = 0  # the tokens left in those


class Holdings:
    """What each key's running sequences hold at one moment."""

    def __init__(self, running: Iterable[Sequence], limits: Limits) -> None:
        self.of: defaultdict[str, KeyHoldings] = defaultdict(KeyHoldings)
        self.promised = 0  # blocks that partial prompts have yet to take
        self._limits = limits
        for sequence in running:
            self.count(sequence)

    def count(self, sequence: Sequence, sign: int = 1) -> None:
        holdings, memory = self.of[sequence.owner], sequence.memory
        holdings.requests += sign * (not sequence.in_stream and not sequence.paused)
        if isinstance(memory, Ring):
            holdings.blocks += 0 if sequence.in_stream else sign * memory.num_blocks
            return
        holdings.blocks += sign * memory.num_held
        if not sequence.paused and sequence.remaining > 1:
            blocks = sign * self.blocks_to_come(sequence)
            self.promised += blocks
            holdings.blocks += blocks
            holdings.partial_prompts += sign
            holdings.backlog += sign * sequence.remaining

    def blocks_to_come(self, sequence: Sequence) -> int:
        if isinstance(memory := sequence.memory, Ring):
            return memory.num_blocks
        return max(0, memory.peak(sequence.num_tokens, self._limits.max_tokens) - memory.num_held)

    def may_start_request(self, owner: str) -> bool:
        """A key below its share of `max_num_seqs` starts one even when the others fill it.

        The limit on a step still holds, so the requests then take turns.
        """
        own, most = self.of[owner], self._limits.max_num_seqs
        if own.partial_prompts >= MAX_PARTIAL_PROMPTS and own.backlog >= self._limits.max_tokens:
            return False
        others = [each.requests for each in self.of.values() if each.requests and each is not own]
        return own.requests + sum(others) < most or own.requests * (1 + len(others)) < most

    def may_displace(self, newcomer: Sequence, blocks: int, victim: Sequence) -> bool:
        """Whether a waiting sequence that needs `blocks` may preempt a running one."""
        if victim.paused:
            return True
        if victim.owner == newcomer.owner:
            return newcomer.in_stream and not victim.in_stream
        own, other = self.of[newcomer.owner], self.of[victim.owner]
        # Two keys with one long request each would otherwise preempt each other by turns.
        is_last = other.requests == 1 and not victim.in_stream and not newcomer.in_stream
        return other.blocks > own.blocks + blocks and not is_last

    def victim(self, candidates: Iterable[Sequence]) -> Sequence | None:
        """One whose client is not reading, or else the last of the key that holds the most."""
        return max(
            candidates,
            key=lambda each: (each.paused, self.of[each.owner].blocks, _rank(each)),
            default=None,
        )
