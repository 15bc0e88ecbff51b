"""A run of tokens, and how far the cache has caught up with it."""

import hashlib
from array import array
from collections.abc import Iterable
from typing import Any

from ringserve.scheduling.prefixes import Scope
from ringserve.scheduling.ring import Ring
from ringserve.scheduling.table import BlockTable
from ringserve.step import UNBOUNDED


class Sequence:
    """Positions below `num_computed` are in the cache; those below `num_tokens` have a token.

    Unless the sequence `samples`, its last token stays uncomputed. That token's logits are what
    scoring or sampling the next one needs, so nothing else has to be saved between commands.
    """

    def __init__(
        self, memory: BlockTable | Ring, token_ids: Iterable[int] = (), *, samples: bool = False
    ) -> None:
        self.memory = memory
        self.task: Any = None  # its owner in the core, until it is removed
        self.samples = samples
        self.num_computed = memory.origin
        self.scored_from = UNBOUNDED  # from here on, each position's logits score the next token
        self.paused = False
        self.owner = ""  # the API key, among which the scheduler shares
        self.priority = 0  # within a key, lower goes first
        self.in_stream = False  # a stream or its ask, which does not count toward max_num_seqs
        self.parent: Sequence | None = None  # an ask's stream, which has the tokens before its own
        self.siblings: list[Sequence] = []  # the unfinished choices of its request
        self.scope: Scope | None = None  # set if it takes part in prefix caching
        self.cached_tokens: int | None = None  # found there when it was first admitted
        self.draft = array("i")  # a guess at the tokens after the last, for the next step
        self.guessed_from = UNBOUNDED  # a draft model's own sequence has guesses from here on
        self._tokens = array("i", token_ids)
        self._first = memory.origin
        self.prompt_length = len(self._tokens)
        self.num_tokens = self._first + self.prompt_length

        # The scheduler's own notes.
        self.arrival = 0
        self.last_served = 0
        self.in_flight = 0  # the steps that hold it and are not committed yet
        self.epoch = 0  # what was scheduled in an earlier epoch is void
        self.long_rope = False
        self.digests: list[bytes] = []
        self.forgotten = hashlib.sha256()  # of the tokens that a ring with a scope has dropped
        self.blocks_offered = 0

    @property
    def remaining(self) -> int:
        count = self.num_tokens - self.num_computed
        return count if self.samples or not count else count - 1

    @property
    def num_certain(self) -> int:
        """Later positions may have to be computed again, as the last one is after a reply."""
        return min(self.num_tokens, self.guessed_from) - 1

    @property
    def first_held(self) -> int:
        """The position of the oldest token that is not forgotten."""
        return self._first

    @property
    def held_tokens(self) -> "array[int]":
        """Those from `first_held` on. This is no copy, so it must be neither changed nor kept."""
        return self._tokens

    def tokens(self, start: int, end: int) -> "array[int]":
        first = self._first
        return self._tokens[start - first if start > first else 0 : end - first]

    def extend(self, token_ids: Iterable[int]) -> None:
        self._tokens.extend(token_ids)
        self.num_tokens = self._first + len(self._tokens)

    def append(self, token_id: int) -> None:
        self._tokens.append(token_id)
        self.num_tokens += 1

    def truncate(self, num_tokens: int) -> None:
        """Take a ring back to where it stood when it had `num_tokens` tokens and was at rest."""
        assert isinstance(self.memory, Ring)
        self.memory.note_length(self.num_tokens)
        del self._tokens[num_tokens - self._first :]
        self.num_tokens, self.samples = num_tokens, False
        self.void()
        computed = min(self.num_computed, max(self.memory.origin, num_tokens - 1))
        self.num_computed = self.memory.rewind(computed)
        assert self.num_computed >= self._first

    def void(self) -> None:
        """Drop the draft, and the results of the steps in flight."""
        self.epoch += 1
        self.in_flight = 0
        del self.draft[:]

    def forget(self, history: int) -> None:
        """Drop all but `history` computed tokens, once that at least halves the buffer."""
        old = self.num_computed - history - self._first
        if old > 0 and 2 * old >= len(self._tokens):
            self._tokens, stale = self._tokens[old:], self._tokens
            self._first += old
            if self.scope is not None:
                self.forgotten.update(stale[:old])
            zero(stale)

    def wipe(self) -> None:
        zero(self._tokens)
        self.digests, self.forgotten = [], hashlib.sha256()


def zero(tokens: "array[int]") -> None:
    memoryview(tokens).cast("B")[:] = bytes(len(tokens) * tokens.itemsize)
